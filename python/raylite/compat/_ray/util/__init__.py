"""What `ray.util` has and `raylite.util` does not."""

from raylite.compat._ray.util.debug import log_once

__all__ = ["log_once"]
