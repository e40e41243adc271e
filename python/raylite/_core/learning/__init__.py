"""Compiled parts of the learning libraries."""
