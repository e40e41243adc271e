"""What Ray keeps under the same name."""

from raylite.experimental import internal_kv

__all__ = ["internal_kv"]
