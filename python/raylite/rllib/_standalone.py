"""Runs a policy that raylite exported. This file needs NumPy and nothing else.

from policy import Policy

action = Policy()(observation)
"""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

VERSION = 1
CLIP = 10.0  # A normalised observation is at most this many deviations from the mean.


class Policy:
    """The greedy policy in an .npz file: by default, policy.npz beside this file."""

    def __init__(self, path: str | None = None) -> None:
        path = path or os.path.join(os.path.dirname(os.path.abspath(__file__)), "policy.npz")
        with np.load(path) as file:
            self._arrays = dict(file)
        self._about = json.loads(self._arrays["about"].tobytes())
        if self._about["version"] > VERSION:
            raise ValueError(f"A later raylite exported {path}. Use the policy.py that it wrote.")

    def __call__(self, observation: Any) -> Any:
        about, arrays = self._about, self._arrays
        signal = encode(about["observations"], observation).astype(np.float32)
        signal = ((signal - arrays["mean"]) / arrays["deviation"]).ravel()
        if about["is_normalized"]:
            signal = signal.clip(-CLIP, CLIP)
        for number in range(about["layers"]):
            if number:
                signal = signal.clip(0) if about["activation"] == "relu" else np.tanh(signal)
            layer = arrays[f"layer{number}"]
            signal = layer[:, :-1] @ signal + layer[:, -1]
        signal = signal[: about["outputs"]]
        if about["actions"]["kind"] == "discrete":
            return int(signal.argmax()) + about["actions"]["start"]
        return to_bounds(about["actions"], (np.tanh(signal) if about["squash"] else signal)[None])[
            0
        ]


def encode(space: dict[str, Any], value: Any) -> Any:
    """Return an observation as one array. Discrete parts become one-hot."""
    if space["kind"] == "box":
        array = np.asarray(value)
        if list(array.shape) != space["shape"]:
            raise ValueError(
                f"An observation must have the shape {tuple(space['shape'])}, not {array.shape}."
            )
        return np.atleast_1d(array)
    if space["kind"] == "discrete":
        if not 0 <= value - space["start"] < space["n"]:
            raise ValueError(f"The observation {value!r} is not in its space, {space}.")
        return (np.arange(space["n"]) == value - space["start"]).astype(np.float32)
    if space["kind"] == "array":
        value = np.ravel(value)
    return np.concatenate([encode(part, value[key]).ravel() for key, part in space["parts"]])


def to_bounds(space: dict[str, Any], actions: Any) -> Any:
    """Map a batch of actions from [-1, 1] to their bounds. Unbounded ones keep their scale."""
    low, high = np.asarray(space["low"]), np.asarray(space["high"])
    if np.isfinite(low).all() and np.isfinite(high).all():
        actions = low + (actions + 1) * (0.5 * (high - low))
    actions = np.minimum(np.maximum(actions, low), high)
    return actions.astype(space["dtype"]).reshape(-1, *space["shape"])
