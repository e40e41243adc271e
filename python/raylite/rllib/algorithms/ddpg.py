"""Deep deterministic policy gradients (Lillicrap and others, 2016).

A critic learns the value of an action, and an actor climbs the critic's slope. `ApexDDPG` is the
same learner, fed by workers. _apex.py has the loop of both.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from raylite.rllib._networks import Adam, Array, Model, side_by_side
from raylite.rllib._policy import State
from raylite.rllib._returns import Transitions
from raylite.rllib.algorithms._apex import (
    APEX_DEFAULTS,
    RANDOM,
    ReplayAlgorithm,
    ReplayConfig,
    ValuePolicy,
    huber,
)

__all__ = ["DDPG", "ApexDDPG", "ApexDDPGConfig", "DDPGConfig"]

# A saturated tanh has no gradient, so the actor's loss penalises the square of its input by this.
_SATURATION_WEIGHT = 1e-3


class DDPGConfig(ReplayConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "gamma": 0.98,
        "actor_lr": None,
        "critic_lr": None,
        "exploration_noise": 0.1,
        "training_intensity": 32,
        "target_network_update_freq": 0,
        "tau": 0.01,
    }


class ApexDDPGConfig(DDPGConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {**APEX_DEFAULTS, "exploration_noise": 0.4}


class _DeterministicPolicy(ValuePolicy):
    squashes = True

    def build(self) -> dict[str, Model]:
        spaces, size = self.spaces, self.spaces.action_size
        if spaces.is_discrete:
            raise ValueError("DDPG needs a Box of actions. For Discrete, use DQN, APEX or PPO.")
        if not np.isfinite([spaces.actions["low"], spaces.actions["high"]]).all():
            raise ValueError("DDPG needs finite bounds on every action. Set them, or use PPO.")
        if spaces.has_images:
            raise ValueError("DDPG's critic takes vectors, not images. Use PPO or A3C.")
        self.actor = self.new_model(size, 0.01)
        self.critic = self.new_model(1, 0.1, (math.prod(spaces.shape) + size,))
        return {"actor": self.actor, "critic": self.critic}

    def explore(self, inputs: Array, rng: np.random.Generator, noise: Array) -> Array:
        shape = len(inputs), self.spaces.action_size
        if noise[0] == RANDOM:
            return rng.uniform(-1, 1, shape).astype(np.float32)
        actions = self.exploit(inputs) + noise[:, None] * rng.standard_normal(shape)
        return np.asarray(actions.clip(-1, 1), np.float32)

    def targets(self, batch: Transitions) -> Array:
        later = self.critic.predict(_pair(batch.successors, self.exploit(batch.successors)))
        return np.asarray(batch.rewards + batch.discounts * later[:, 0])

    def errors(self, batch: Transitions) -> Array:
        values = self.critic.predict(_pair(batch.observations, batch.actions))
        return np.asarray(values[:, 0] - self.targets(batch))

    def critic_gradient(
        self, batch: Transitions, weights: Array, targets: Array
    ) -> tuple[Array, Array, float]:
        """Differentiate the weighted mean of Huber's loss. Return also the errors and the loss."""
        errors = self.critic.forward(_pair(batch.observations, batch.actions))[:, 0] - targets
        loss, of_values = huber(errors, weights)
        return self.critic.backward(of_values[:, None]), errors, loss

    def actor_gradient(self, inputs: Array) -> tuple[Array, float]:
        """Differentiate the mean of -Q(s, tanh(u)) + weight |u|^2. Return also the mean of Q."""
        outputs, share = self.actor.forward(inputs), 1 / len(inputs)
        actions = np.tanh(outputs)
        values = self.critic.forward(_pair(inputs, actions))
        slopes = self.critic.input_gradient(np.full_like(values, -share))[:, -actions.shape[1] :]
        of_outputs = slopes * (1 - actions * actions) + (2 * _SATURATION_WEIGHT * share) * outputs
        return self.actor.backward(of_outputs), float(values.sum()) * share


def _pair(inputs: Array, actions: Array) -> Array:
    return side_by_side([inputs.reshape(len(inputs), -1), actions])


class DDPG(ReplayAlgorithm):
    _name = "DDPG"
    _config_class: ClassVar[type[DDPGConfig]] = DDPGConfig
    _policy_class = _DeterministicPolicy
    _noise_setting = "exploration_noise"

    def _prepare(self) -> dict[str, State]:
        self._optimizers = {name: Adam(model) for name, model in self._policy.models.items()}
        states = {f"{name}_adam": adam.state for name, adam in self._optimizers.items()}
        return {**super()._prepare(), **states}

    def _update(self, batch: Transitions, weights: Array) -> tuple[Array, dict[str, float]]:
        targets = self._target.targets(batch)
        gradient, errors, loss = self._policy.critic_gradient(batch, weights, targets)
        self._apply("critic", gradient, self.config.critic_lr)
        gradient, mean_q = self._policy.actor_gradient(batch.observations)
        self._apply("actor", gradient, self.config.actor_lr)
        return errors, {"critic_loss": loss, "mean_q": mean_q}

    def _apply(self, name: str, gradient: Array, rate: Any) -> None:
        rate = self._now(self.config.lr if rate is None else rate)
        self._optimizers[name].apply(gradient, rate, self.config.grad_clip)


class ApexDDPG(DDPG):
    _name = "APEX_DDPG"
    _config_class = ApexDDPGConfig
