"""Holds `execution`."""
