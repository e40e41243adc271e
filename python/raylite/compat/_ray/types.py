"""For annotations."""

from raylite import ObjectRef

__all__ = ["ObjectRef"]
