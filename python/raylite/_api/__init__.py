"""Layer 5: the functions and classes that `raylite` exports."""
