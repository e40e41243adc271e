"""The small helpers that custom models and scripts import."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from raylite._base.extras import import_extra

__all__ = [
    "FLOAT_MAX",
    "FLOAT_MIN",
    "convert_to_numpy",
    "override",
    "softmax",
    "try_import_torch",
    "unsquash_action",
]

_Member = TypeVar("_Member")

FLOAT_MAX = 3.4e38
FLOAT_MIN = -FLOAT_MAX


def override(parent_cls: type) -> Callable[[_Member], _Member]:
    """Mark a method as replacing the parent's. It has no effect."""
    return lambda method: method


def try_import_torch(error: bool = False) -> tuple[Any, Any]:
    if not error and find_spec("torch") is None:
        return None, None
    torch = import_extra("torch", "A custom model", "torch")
    return torch, torch.nn


def convert_to_numpy(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: convert_to_numpy(value) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(map(convert_to_numpy, x))
    return x.detach().cpu().numpy() if hasattr(x, "detach") else x


def unsquash_action(action: Any, action_space_struct: Any) -> Any:
    """Stretch an action from a module's scale of -1 to 1 to the bounds of its Box."""
    space = action_space_struct
    if isinstance(action, dict):
        return {key: unsquash_action(part, space[key]) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(map(unsquash_action, action, space))
    if not (hasattr(space, "low") and space.dtype.kind == "f" and space.is_bounded()):
        return action
    stretched = space.low + (np.asarray(action) + 1) * (space.high - space.low) / 2
    return stretched.clip(space.low, space.high)


def softmax(x: Any, axis: int = -1) -> Any:
    powers = np.exp(np.asarray(x) - np.max(x, axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)
