"""Custom models of the newer API."""
