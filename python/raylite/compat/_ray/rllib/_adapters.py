"""Converts between raylite's flat batches and spaces, and those that RLlib's models expect."""

from __future__ import annotations

from typing import Any

import numpy as np

from raylite._base.extras import import_extra
from raylite.rllib._settings import Settings
from raylite.rllib._spaces import Spaces

torch = import_extra("torch", "A custom model", "torch")
_LEAST_LOGIT = -1e9  # A mask often adds -inf, which would make entropies NaN.


def as_space(described: dict[str, Any]) -> Any:
    """Rebuild a space. The bounds of observations are not kept, so they are their type's."""
    from gymnasium import spaces

    kind = described["kind"]
    if kind == "discrete":
        return spaces.Discrete(described["n"], start=described["start"])
    if kind == "box":
        shape, dtype = tuple(described["shape"]), np.dtype(described["dtype"])
        if "low" in described:
            low, high = (np.array(described[end], dtype).reshape(shape) for end in ("low", "high"))
        elif dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max  # type: ignore[assignment]
        else:
            low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)  # type: ignore[assignment]
        return spaces.Box(low, high, shape, dtype)
    parts = {key: as_space(part) for key, part in described["parts"]}
    if kind == "array":
        sizes, starts = zip(*((part.n, part.start) for part in parts.values()), strict=True)
        return spaces.MultiDiscrete(sizes, start=starts)
    return spaces.Tuple(parts.values()) if _is_tuple(described) else spaces.Dict([*parts.items()])


def _is_tuple(described: dict[str, Any]) -> bool:
    return all(key == number for number, (key, _) in enumerate(described["parts"]))


def restored(described: dict[str, Any], flat: Any, is_one_hot: bool) -> Any:
    """Give a batch of encoded observations the structure of their space."""
    kind = described["kind"]
    if kind == "box":
        return flat.reshape(len(flat), *described["shape"])
    if is_one_hot and kind in ("discrete", "array"):
        return flat
    if kind == "discrete":
        return flat.argmax(1) + described["start"]
    sizes = [int(np.prod(Spaces(part, {}, False).shape)) for _, part in described["parts"]]
    pieces = zip(described["parts"], flat.split(sizes, 1), strict=True)
    parts = {key: restored(part, piece, is_one_hot) for (key, part), piece in pieces}
    if kind == "array":
        return torch.stack([*parts.values()], 1)
    return tuple(parts.values()) if _is_tuple(described) else parts


def output_count(spaces: Spaces) -> int:
    return spaces.action_size + int(spaces.is_real.sum())


def has_values(config: Settings) -> bool:
    """DQN takes a model's outputs as the actions' values, and needs no value of the state."""
    return bool(config.get("dueling") is None)


def joined(model: Any, parameters: Any, values: Any, spaces: Spaces) -> Any:
    """Lay a model's outputs out as `ActorCritic` reads them: all log deviations after all means."""
    count, width = len(parameters), output_count(spaces)
    if parameters.shape != (count, width) or (values is not None and values.numel() != count):
        raise ValueError(
            f"{type(model).__name__} must give {width} inputs of the actions' distribution and one "
            f"value for each observation, not the shapes {tuple(parameters.shape)} and "
            f"{tuple(getattr(values, 'shape', ()))}. A Box needs means, and then the "
            "logarithms of deviations."
        )
    parameters = parameters.clamp(min=_LEAST_LOGIT)
    return parameters if values is None else torch.cat([parameters, values.reshape(count, 1)], 1)


def require_plain(model: Any, has_plain_loss: bool) -> None:
    name = type(model).__name__
    if len(model.get_initial_state()):
        raise ValueError(
            f"raylite does not support a custom model with a state, as {name} has. Set use_lstm "
            "for the built-in model, or around a plain torch.nn.Module."
        )
    if not has_plain_loss:
        raise ValueError(
            f"raylite does not support {name}'s own loss or distribution of actions. Remove it."
        )
