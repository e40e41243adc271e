"""Describes the policies of a multi-agent run."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from raylite.rllib._networks import Array, Constant, Model
from raylite.rllib._policy import Policy
from raylite.rllib._standalone import greedy

__all__ = ["PolicySpec", "RandomPolicy"]


class PolicySpec(NamedTuple):
    """A value of `policies`. What is None comes from the algorithm and the environment."""

    policy_class: Any = None  # The algorithm's own, or RandomPolicy.
    observation_space: Any = None
    action_space: Any = None
    config: dict[str, Any] | None = None  # Settings that differ for this policy.


class RandomPolicy(Policy):
    """Takes any allowed action with the same chance, in evaluation too. It is never trained."""

    def build(self) -> dict[str, Model]:
        self.actor, self.filter = Constant(self._size), None
        self.spaces = self.spaces.normalized()
        return {}

    def act(self, inputs: Array, rng: np.random.Generator, noise: Any, explores: bool) -> Array:
        scores = self.masked(rng.uniform(-1, 1, (len(inputs), self._size)), inputs)
        return np.asarray(greedy(self.spaces.actions, scores.astype(np.float32)))
