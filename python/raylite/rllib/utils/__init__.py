"""Helpers for callbacks and for reading results."""
