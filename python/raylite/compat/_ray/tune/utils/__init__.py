"""Holds `ray.tune.utils.mock_trainable`."""
