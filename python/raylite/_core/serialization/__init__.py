"""Turns values into bytes and back."""
