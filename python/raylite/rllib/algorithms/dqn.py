"""Deep Q-learning (Mnih and others, 2015), with double Q-learning and a dueling head.

`ApexDQN` is the same learner, fed by workers. _apex.py has the loop of both.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from raylite.rllib._networks import Adam, Array, Model, side_by_side
from raylite.rllib._policy import State
from raylite.rllib._returns import Transitions
from raylite.rllib.algorithms._apex import (
    APEX_DEFAULTS,
    ReplayAlgorithm,
    ReplayConfig,
    ValuePolicy,
    huber,
)

__all__ = ["DQN", "ApexDQN", "ApexDQNConfig", "DQNConfig"]


class DQNConfig(ReplayConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "double_q": True,
        "dueling": True,
        "epsilon": [[0, 1.0], [20_000, 0.02]],
        "training_intensity": 16,
        "target_network_update_freq": 8192,
        "tau": 1.0,
    }


class ApexDQNConfig(DQNConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {**APEX_DEFAULTS, "epsilon": 0.4}


class _QPolicy(ValuePolicy):
    """A dueling model's outputs are each action's advantage, and then the state's value."""

    def build(self) -> dict[str, Model]:
        if not self.spaces.is_discrete:
            raise ValueError("DQN needs Discrete actions. For a Box, use DDPG, APEX_DDPG or PPO.")
        self.actor = self.new_model(self.spaces.action_size + self.config.dueling, 0.1)
        return {"q": self.actor}

    def explore(self, inputs: Array, rng: np.random.Generator, noise: Array) -> Array:
        drawn = rng.integers(self.spaces.action_size, size=len(inputs))
        return np.where(rng.random(len(inputs)) < noise, drawn, self.exploit(inputs))

    def _q(self, outputs: Array, actions: Array) -> Array:
        chosen: Array = outputs[np.arange(len(actions)), actions]
        if self.config.dueling:
            chosen += outputs[:, -1] - outputs[:, :-1].sum(1) / self.spaces.action_size
        return chosen

    def targets(self, batch: Transitions, target: _QPolicy) -> Array:
        outputs = target.actor.predict(batch.successors)
        if self.config.double_q and target is not self:
            # This policy chooses the action, and the target policy gives its value.
            best = self.exploit(batch.successors)
        else:
            best = outputs[:, : self.spaces.action_size].argmax(1)
        return np.asarray(batch.rewards + batch.discounts * self._q(outputs, best))

    def errors(self, batch: Transitions) -> Array:
        values = self._q(self.actor.predict(batch.observations), batch.actions)
        return np.asarray(values - self.targets(batch, self))

    def gradient(
        self, batch: Transitions, weights: Array, target: _QPolicy
    ) -> tuple[Array, Array, dict[str, float]]:
        """Differentiate the weighted mean of Huber's loss. Return also the errors."""
        targets, size = self.targets(batch, target), self.spaces.action_size
        values = self._q(self.actor.forward(batch.observations), batch.actions)
        loss, of_values = huber(values - targets, weights)
        of_outputs = ((np.arange(size)[:, None] == batch.actions) * of_values).T
        if self.config.dueling:
            of_state = of_values[:, None]
            of_outputs = side_by_side([of_outputs - of_state / size, of_state])
        statistics = {"total_loss": loss, "mean_q": float(values.sum()) / len(values)}
        return self.actor.backward(of_outputs), values - targets, statistics


class DQN(ReplayAlgorithm):
    _name = "DQN"
    _config_class: ClassVar[type[DQNConfig]] = DQNConfig
    _policy_class = _QPolicy
    _noise_setting = "epsilon"

    def _prepare(self) -> dict[str, State]:
        self._optimizer = Adam(self._policy.actor)
        return {**super()._prepare(), "adam": self._optimizer.state}

    def _update(self, batch: Transitions, weights: Array) -> tuple[Array, dict[str, float]]:
        gradient, errors, statistics = self._policy.gradient(batch, weights, self._target)
        norm = self._optimizer.apply(gradient, self._now(self.config.lr), self.config.grad_clip)
        return errors, {**statistics, "grad_gnorm": norm}


class ApexDQN(DQN):
    _name = "APEX"
    _config_class = ApexDQNConfig
