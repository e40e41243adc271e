"""Runs a policy that raylite exported. This file needs NumPy and nothing else.

from policy import Policy

action = Policy()(observation)
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

VERSION = 2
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
        seen = encode(about["observations"], observation).astype(np.float32)
        signal = ((seen - arrays["mean"]) / arrays["deviation"]).ravel()
        if about["is_normalized"]:
            signal = signal.clip(-CLIP, CLIP)
        mask = slice(*about.get("mask") or (0, 0))
        signal[mask] = allowed = seen.ravel()[mask]
        for number in range(about["layers"]):
            if number and about["activation"] != "linear":
                signal = signal.clip(0) if about["activation"] == "relu" else np.tanh(signal)
            layer = arrays[f"layer{number}"]
            signal = layer[:, :-1] @ signal + layer[:, -1]
        signal = signal[: about["outputs"]]
        if allowed.any():
            signal = np.where(allowed, signal, -np.inf)
        signal = np.tanh(signal) if about["squash"] else signal
        return decode(about["actions"], greedy(about["actions"], signal[None]))[0]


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
    if space.get("is_scaled", True) and np.isfinite(low).all() and np.isfinite(high).all():
        actions = low + (actions + 1) * (0.5 * (high - low))
    if space.get("is_clipped", True):
        actions = np.minimum(np.maximum(actions, low), high)
    return actions.astype(space["dtype"]).reshape(-1, *space["shape"])


def leaves(space: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the Discrete and Box parts of a space, in order."""
    if "parts" not in space:
        return [space]
    return [leaf for _, part in space["parts"] for leaf in leaves(part)]


def greedy(space: dict[str, Any], outputs: Any) -> Any:
    """Turn a batch of logits and means into actions: indexes, numbers, or rows of both."""
    if "parts" not in space:
        return outputs.argmax(1) if space["kind"] == "discrete" else outputs
    ends = np.cumsum([leaf.get("n") or len(leaf["low"]) for leaf in leaves(space)])
    chosen = map(greedy, leaves(space), np.split(outputs, ends[:-1], 1))
    return np.column_stack(list(chosen)).astype(np.float32)


def decode(space: dict[str, Any], actions: Any) -> Any:
    """Return a batch of the policy's actions as the environment takes them."""
    if space["kind"] == "discrete":
        return (actions.ravel().astype(np.int64) + space["start"]).tolist()
    if space["kind"] == "box":
        return to_bounds(space, actions)
    ends = np.cumsum([1 if "n" in leaf else len(leaf["low"]) for leaf in leaves(space)])
    columns = map(decode, leaves(space), np.split(actions, ends[:-1], 1))
    return [_assemble(space, iter(row)) for row in zip(*columns, strict=True)]


def _assemble(space: dict[str, Any], values: Iterator[Any]) -> Any:
    if "parts" not in space:
        return next(values)
    parts = {key: _assemble(part, values) for key, part in space["parts"]}
    if space["kind"] == "array":
        return np.array(list(parts.values()), space["dtype"]).reshape(space["shape"])
    return tuple(parts.values()) if space["kind"] == "tuple" else parts
