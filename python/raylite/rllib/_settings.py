"""Settings as policies and env runners see them."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from raylite.rllib._common_settings import RULES

__all__ = ["RULES", "Settings", "value_at"]


class Settings(Protocol):
    """An `AlgorithmConfig`: it has an attribute for each setting."""

    def __getattr__(self, name: str) -> Any: ...


def value_at(schedule: Any, steps: int) -> float:
    if isinstance(schedule, (list, tuple)):
        return float(np.interp(steps, *zip(*schedule, strict=True)))  # type: ignore[call-overload]
    return float(schedule)
