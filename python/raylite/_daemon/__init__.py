"""Layer 3: a node's daemon. Its hot paths are in `_core`."""
