"""Layer 4: worker processes, the fork servers that they come from, and local mode."""
