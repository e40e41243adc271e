"""Another place of `free`."""

from raylite.compat._ray.internal import free

__all__ = ["free"]
