"""Holds `interfaces`."""
