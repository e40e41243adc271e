"""The small helpers that custom models and scripts import."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from raylite._base.extras import import_extra
from raylite.tune.utils import flatten_dict

__all__ = [
    "FLOAT_MAX",
    "FLOAT_MIN",
    "DeveloperAPI",
    "PublicAPI",
    "check_learning_achieved",
    "convert_to_numpy",
    "convert_to_torch_tensor",
    "override",
    "softmax",
    "try_import_tf",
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


def try_import_tf(error: bool = False) -> tuple[None, None, None]:
    """Answer as RLlib does where TensorFlow is not installed."""
    if error:
        raise ImportError("raylite has no TensorFlow models. Write the model for PyTorch.")
    return None, None, None


def PublicAPI(member: Any = None, **options: Any) -> Any:
    """Mark a class or function, with or without options. It has no effect."""
    return PublicAPI if member is None else member


DeveloperAPI = PublicAPI


def check_learning_achieved(
    tune_results: Any,
    min_value: float,
    evaluation: bool | None = None,
    metric: str = "env_runners/episode_return_mean",
) -> None:
    """Raise unless a trial's last result has reached this. By default, evaluation's counts."""
    values = []
    for result in tune_results:
        flat, evaluated = flatten_dict(result.metrics), f"evaluation/{metric}"
        is_evaluated = evaluated in flat if evaluation is None else evaluation
        values.append(flat.get(evaluated if is_evaluated else metric, np.nan))
    if not any(value >= min_value for value in values):
        raise ValueError(f"No trial's {metric} has reached {min_value}. They have {values}.")


def convert_to_torch_tensor(x: Any, device: Any = None) -> Any:
    if isinstance(x, dict):
        return {key: convert_to_torch_tensor(value, device) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(convert_to_torch_tensor(each, device) for each in x)
    torch = try_import_torch(error=True)[0]
    tensor = torch.as_tensor(x, device=device)
    return tensor.float() if tensor.dtype == torch.float64 else tensor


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
