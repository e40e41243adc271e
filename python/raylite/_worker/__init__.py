"""Worker processes, and the templates that they are forked from."""
