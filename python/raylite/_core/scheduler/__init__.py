"""Decides what runs where, and counts references. It does no I/O and reads no clock."""
