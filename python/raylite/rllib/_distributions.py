"""Distributions over actions, with the gradients that the losses need.

Each takes a batch of parameters, which are logits or means and then the logarithms of any
deviations, and the actions that were taken. Inside, arrays have one column for each sample.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from raylite.rllib._networks import Array
from raylite.rllib._standalone import leaves

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


class Categorical:
    def __init__(self, logits: Array, actions: Array) -> None:
        shifted = logits.T - logits.T.max(0)
        self._logs = shifted - np.log(np.exp(shifted).sum(0))
        self._chances = np.exp(self._logs)
        self._taken = np.arange(logits.shape[1])[:, None] == actions.ravel()
        self.log_probability: Array = (self._logs * self._taken).sum(0)

    @property
    def entropy(self) -> Array:
        return np.asarray(-(self._chances * self._logs).sum(0))

    def gradient(self, of_log_probability: Array, of_entropy: float) -> Array:
        """Return the loss's gradient by the parameters, given those by the two attributes."""
        gradient: Array = (self._taken - self._chances) * of_log_probability
        if of_entropy:
            gradient -= of_entropy * self._chances * (self._logs + self.entropy)
        return gradient.T

    def divergence(self, old: Any) -> tuple[Array, Array]:
        """Return KL(old, self), and its gradient by the parameters."""
        return (old._chances * (old._logs - self._logs)).sum(0), (self._chances - old._chances).T


class Gaussian:
    def __init__(self, parameters: Array, actions: Array) -> None:
        size = actions.shape[1]
        self._means, self._logs = parameters.T[:size], parameters.T[size:]
        self._precision = np.exp(-self._logs)
        self._scores = (actions.T - self._means) * self._precision
        self.log_probability: Array = -(0.5 * self._scores**2 + self._logs + _LOG_ROOT_TAU).sum(0)

    @property
    def entropy(self) -> Array:
        return np.asarray((self._logs + (0.5 + _LOG_ROOT_TAU)).sum(0))

    def gradient(self, of_log_probability: Array, of_entropy: float) -> Array:
        of_means = self._scores * self._precision * of_log_probability
        of_logs = (self._scores**2 - 1) * of_log_probability + of_entropy
        return np.concatenate([of_means, of_logs]).T

    def divergence(self, old: Any) -> tuple[Array, Array]:
        shift = (self._means - old._means) * self._precision
        spread = shift**2 + (self._precision / old._precision) ** 2
        value = (self._logs - old._logs + 0.5 * (spread - 1)).sum(0)
        return value, np.concatenate([shift * self._precision, 1 - spread]).T


class Product:
    """Independent distributions, one for each part of an action."""

    def __init__(self, space: dict[str, Any], parameters: Array, actions: Array) -> None:
        parts = leaves(space)
        self._shape, self._parts = parameters.shape, list[tuple[Any, Array]]()
        at, taken_at, log_at = 0, 0, sum(part.get("n") or len(part["low"]) for part in parts)
        for part in parts:
            reals = len(part.get("low", ()))
            size, width = reals or part["n"], reals or 1
            columns = np.r_[at : at + size, log_at : log_at + reals]
            kind = Gaussian if reals else Categorical
            own = kind(parameters[:, columns], actions[:, taken_at : taken_at + width])
            self._parts.append((own, columns))
            at, taken_at, log_at = at + size, taken_at + width, log_at + reals
        self.log_probability: Array = np.sum([own.log_probability for own, _ in self._parts], 0)

    @property
    def entropy(self) -> Array:
        return np.asarray(sum(own.entropy for own, _ in self._parts))

    def gradient(self, of_log_probability: Array, of_entropy: float) -> Array:
        gradient = np.empty(self._shape, np.float32)
        for own, columns in self._parts:
            gradient[:, columns] = own.gradient(of_log_probability, of_entropy)
        return gradient

    def divergence(self, old: Any) -> tuple[Array, Array]:
        total, gradient = np.zeros(self._shape[0], np.float32), np.empty(self._shape, np.float32)
        for (own, columns), (other, _) in zip(self._parts, old._parts, strict=True):
            value, gradient[:, columns] = own.divergence(other)
            total += value
        return total, gradient


Distribution = Categorical | Gaussian | Product


def distribution(space: dict[str, Any], parameters: Array, actions: Array) -> Distribution:
    if "parts" in space:
        return Product(space, parameters, actions)
    return (Categorical if space["kind"] == "discrete" else Gaussian)(parameters, actions)
