"""Layer 7: tools that start and debug clusters."""
