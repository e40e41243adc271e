"""What `ray.util` has and `raylite.util` does not."""
