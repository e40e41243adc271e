"""The settings of the built-in model."""
