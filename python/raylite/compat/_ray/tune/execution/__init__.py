"""Holds `ray.tune.execution.placement_groups`, which is an alias."""
