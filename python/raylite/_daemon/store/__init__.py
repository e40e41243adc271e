"""The object store's I/O: spilling to disk, and transfers between nodes."""
