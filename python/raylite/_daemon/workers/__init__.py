"""The daemon's clients: workers, the fork servers that make them, and drivers."""
