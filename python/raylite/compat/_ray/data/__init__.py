"""Adds no names to `raylite.data`, only the private modules below."""
