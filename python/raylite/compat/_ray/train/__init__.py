"""Ray's other places for Train's names."""
