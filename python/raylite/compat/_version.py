"""The version of Ray that raylite claims to be."""

RAY_VERSION = "2.61.0"
