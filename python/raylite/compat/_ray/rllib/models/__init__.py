"""Custom models of the older API."""
