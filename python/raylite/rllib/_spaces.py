"""An environment's spaces as plain data, which a checkpoint can hold without gymnasium."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import numpy as np

from raylite.rllib._networks import Array
from raylite.rllib._settings import Settings
from raylite.rllib._standalone import decode, encode, leaves


class Spaces(NamedTuple):
    observations: dict[str, Any]
    actions: dict[str, Any]
    is_atari: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an encoded observation."""
        return tuple(self.observations.get("shape") or [_size(self.observations)])

    @property
    def has_bytes(self) -> bool:
        return self.observations.get("dtype") == "uint8"

    @property
    def has_images(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_discrete(self) -> bool:
        return bool(self.actions["kind"] == "discrete")

    @property
    def is_box(self) -> bool:
        return bool(self.actions["kind"] == "box")

    @property
    def action_size(self) -> int:
        """How many logits and means choose an action."""
        return _size(self.actions)

    @property
    def is_real(self) -> Array:
        """Which of those are means."""
        parts = leaves(self.actions)
        return np.repeat(["low" in part for part in parts], [_size(part) for part in parts])

    @property
    def mask(self) -> slice | None:
        """Where an encoded observation says which discrete actions are allowed."""
        start = 0
        for key, part in self.observations.get("parts", ()):
            if key == "action_mask" and _size(part) == self.action_size and not self.is_real.any():
                return slice(start, start + _size(part))
            start += _size(part)
        return None

    def normalized(self) -> Spaces:
        """Undo `normalize_actions=False`, for a policy whose actions never leave -1 to 1."""
        actions = copy.deepcopy(self.actions)
        for leaf in leaves(actions):
            if "low" in leaf:
                leaf.update(is_scaled=True, is_clipped=True)
        return self._replace(actions=actions)

    def for_env(self, actions: Array) -> Any:
        """Convert a batch of the policy's actions."""
        return decode(self.actions, actions)

    def encode_action(self, action: Any, space: Any = None) -> Array:
        """Turn an environment's action into one-hot parts, and numbers on the policy's scale."""
        space = space or self.actions
        if space["kind"] in ("nested", "tuple"):
            parts = [self.encode_action(action[key], part) for key, part in space["parts"]]
            return np.concatenate(parts)
        if "low" not in space:
            return np.asarray(encode(space, action))
        low, high = np.array(space["low"]), np.array(space["high"])
        if not (space.get("is_scaled", True) and np.isfinite([low, high]).all()):
            return np.ravel(action)
        return np.asarray(2 * (np.ravel(action) - low) / np.maximum(high - low, 1e-30) - 1)


def describe(observations: Any, actions: Any, is_atari: bool, config: Settings, env: Any) -> Spaces:
    from gymnasium import spaces

    for name, space in (("observation_space", observations), ("action_space", actions)):
        if not isinstance(space, spaces.Space):
            raise TypeError(
                f"The environment {env} has no gymnasium space as its {name}. Subclass "
                "gymnasium.Env or MultiAgentEnv, and set it in __init__."
            )
    described = _describe_actions(actions)
    for leaf in leaves(described):
        if "low" in leaf and not config.normalize_actions:
            leaf.update(is_scaled=False, is_clipped=config.clip_actions)
    return Spaces(_describe(observations), described, is_atari)


def _describe_actions(space: Any) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return _describe(space)
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        low, high = space.low.ravel().tolist(), space.high.ravel().tolist()
        return {**_describe(space), "low": low, "high": high}
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), space.dtype)
    if isinstance(space, spaces.MultiDiscrete):
        return {**_describe(space), "shape": list(space.shape), "dtype": space.dtype.name}
    if not isinstance(space, (spaces.Dict, spaces.Tuple)):
        raise ValueError(
            "Actions must be Discrete, MultiDiscrete, MultiBinary or a Box of floats, or a Tuple "
            f"or Dict of those, not {space}. Convert them with a gymnasium.ActionWrapper."
        )
    is_dict = isinstance(space, spaces.Dict)
    parts = space.spaces.items() if is_dict else enumerate(space.spaces)
    described = [[key, _describe_actions(part)] for key, part in parts]
    return {"kind": "nested" if is_dict else "tuple", "parts": described}


def _describe(space: Any) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, (spaces.Box, spaces.MultiBinary)):
        return {"kind": "box", "shape": [int(n) for n in space.shape], "dtype": space.dtype.name}
    if isinstance(space, spaces.Discrete):
        return {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
    kind = "nested"
    if isinstance(space, spaces.MultiDiscrete):
        pairs = zip(np.ravel(space.nvec), np.ravel(space.start), strict=True)
        kind, space = "array", spaces.Tuple([spaces.Discrete(n, start=at) for n, at in pairs])
    if not isinstance(space, (spaces.Dict, spaces.Tuple)):
        raise ValueError(
            f"Observations in {space} have no fixed size. Convert them to a Box with a "
            "gymnasium.ObservationWrapper."
        )
    parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return {"kind": kind, "parts": [[key, _describe(part)] for key, part in parts]}


def _size(space: dict[str, Any]) -> int:
    if "parts" in space:
        return sum(_size(part) for _, part in space["parts"])
    return int(space["n"] if "n" in space else math.prod(space["shape"]))
