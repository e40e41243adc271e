"""The scheduler's dealings with other nodes."""
