"""An environment's spaces as plain data, which a checkpoint can hold without gymnasium."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from raylite.rllib._networks import Array
from raylite.rllib._standalone import to_bounds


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
    def action_size(self) -> int:
        return _size(self.actions)

    def for_env(self, actions: Array) -> Any:
        """Convert a batch of the policy's actions."""
        if self.is_discrete:
            return (actions + self.actions["start"]).tolist()
        return to_bounds(self.actions, actions)


def describe(env: Any, is_atari: bool) -> Spaces:
    from gymnasium import spaces

    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), spaces.Space):
            raise TypeError(
                f"The environment {env} has no gymnasium space as its {name}. Subclass "
                "gymnasium.Env, and set it in __init__."
            )
    space = env.action_space
    is_real = isinstance(space, spaces.Box) and space.dtype.kind == "f"
    if not (is_real or isinstance(space, spaces.Discrete)):
        raise ValueError(
            f"Actions must be Discrete or a Box of floats, not {space}. Convert them with a "
            "gymnasium.ActionWrapper."
        )
    actions = _describe(space)
    if is_real:
        actions.update(low=space.low.ravel().tolist(), high=space.high.ravel().tolist())
    return Spaces(_describe(env.observation_space), actions, is_atari)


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
