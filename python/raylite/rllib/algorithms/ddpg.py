"""Deep deterministic policy gradients (Lillicrap and others, 2016).

A critic learns the value of an action, and an actor climbs the critic's slope. `TD3` (Fujimoto and
others, 2018) is the same learner with two critics, noise on the target's actions, and fewer steps
of the actor. `ApexDDPG` is the same learner, fed by workers. _apex.py has the loop of all three.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from raylite._base.validators import flag, optional
from raylite.rllib import _exploration
from raylite.rllib import _rules as rules
from raylite.rllib._common_settings import MODEL_RULES
from raylite.rllib._networks import Array, Model
from raylite.rllib._returns import Transitions
from raylite.rllib.algorithms._apex import Learner, ReplayAlgorithm
from raylite.rllib.algorithms._critics import CriticPolicy
from raylite.rllib.algorithms._replay_config import APEX_DEFAULTS, RATE, ReplayConfig

__all__ = ["DDPG", "TD3", "ApexDDPG", "ApexDDPGConfig", "DDPGConfig", "TD3Config"]

# A saturated tanh has no gradient, so the actor's loss penalises the square of its input by this.
_SATURATION_WEIGHT = 1e-3


class DDPGConfig(ReplayConfig):
    _INTENSITY = 32
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "gamma": 0.98,
        "actor_lr": None,
        "critic_lr": None,
        "actor_hiddens": None,
        "critic_hiddens": None,
        "actor_hidden_activation": None,
        "critic_hidden_activation": None,
        "l2_reg": 0.0,
        "exploration_noise": 0.1,
        "twin_q": False,
        "policy_delay": 1,
        "smooth_target_policy": False,
        "target_noise": 0.2,
        "target_noise_clip": 0.5,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "actor_lr": RATE,
        "critic_lr": RATE,
        "actor_hiddens": optional(rules.sizes),
        "critic_hiddens": optional(rules.sizes),
        "actor_hidden_activation": optional(MODEL_RULES["fcnet_activation"]),
        "critic_hidden_activation": optional(MODEL_RULES["fcnet_activation"]),
        "l2_reg": optional(rules.between(0)),
        "exploration_noise": rules.schedule(rules.between(0)),
        "exploration_config": _exploration.rule("OrnsteinUhlenbeckNoise", "GaussianNoise"),
        "twin_q": flag,
        "policy_delay": rules.count(1),
        "smooth_target_policy": flag,
        "target_noise": rules.between(0),
        "target_noise_clip": rules.between(0),
    }


class TD3Config(DDPGConfig):
    _INTENSITY = 64
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "lr": 3e-3,
        "twin_q": True,
        "policy_delay": 2,
        "smooth_target_policy": True,
        "prioritized_replay_alpha": 0.0,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "exploration_config": _exploration.rule("GaussianNoise", "OrnsteinUhlenbeckNoise"),
    }


class ApexDDPGConfig(DDPGConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {**APEX_DEFAULTS, "exploration_noise": 0.4}


class _DeterministicPolicy(CriticPolicy):
    is_deterministic = True

    def build(self) -> dict[str, Model]:
        name = "TD3" if self.config.twin_q else "DDPG"
        self.require_plain_model(name)
        self.require_bounded_box(name)
        self._noise = _exploration.ActionNoise(self.config, self.spaces.action_size)
        self.actor = self.new_model(self.spaces.action_size, 0.01, settings=self._layers("actor"))
        return {"actor": self.actor, **self.build_critics(self._layers("critic"))}

    def _layers(self, part: str) -> dict[str, Any]:
        given = {
            "fcnet_hiddens": getattr(self.config, f"{part}_hiddens"),
            "fcnet_activation": getattr(self.config, f"{part}_hidden_activation"),
        }
        return {name: value for name, value in given.items() if value is not None}

    def explore(self, inputs: Array, rng: np.random.Generator, noise: Array) -> Array:
        if noise[0] == _exploration.RANDOM:
            return self.random_actions(len(inputs), rng)
        actions = self.exploit(inputs) + noise[:, None] * self._noise.draw(len(inputs), rng)
        return np.asarray(actions.clip(-1, 1), np.float32)

    def targets(self, batch: Transitions, rng: np.random.Generator) -> Array:
        config, actions = self.config, self.exploit(batch.successors)
        if config.smooth_target_policy:
            noise = config.target_noise * rng.standard_normal(actions.shape, np.float32)
            noise = noise.clip(-config.target_noise_clip, config.target_noise_clip)
            actions = (actions + noise).clip(-1, 1)
        return np.asarray(batch.rewards + batch.discounts * self.values(batch.successors, actions))

    def errors(self, batch: Transitions, rng: np.random.Generator) -> Array:
        return np.asarray(self.values(batch.observations, batch.actions) - self.targets(batch, rng))

    def actor_gradient(self, inputs: Array) -> tuple[Array, float]:
        """Differentiate the mean of -Q(s, tanh(u)) + weight |u|^2. Return also the mean of Q."""
        outputs, share = self.actor.forward(inputs), 1 / len(inputs)
        actions = np.tanh(outputs)
        values, slopes = self.slopes(inputs, actions, 1)
        of_outputs = 2 * _SATURATION_WEIGHT * outputs - slopes * (1 - actions * actions)
        return self.actor.backward(of_outputs * share), float(values.sum()) * share


class _DeterministicLearner(Learner):
    def update(self, batch: Transitions, weights: Array) -> tuple[Array, dict[str, float]]:
        config, targets = self.config, self.target.targets(batch, self.rng)
        gradients, errors, loss = self.policy.critic_gradients(batch, weights, targets)
        for name, gradient in gradients.items():
            self.apply(name, self._regularized(name, gradient), config.critic_lr)
        statistics = {"critic_loss": loss}
        if self.optimizers["critic"].state["steps"][0] % config.policy_delay == 0:
            gradient, statistics["mean_q"] = self.policy.actor_gradient(batch.observations)
            self.apply("actor", self._regularized("actor", gradient), config.actor_lr)
        return errors, statistics

    def _regularized(self, name: str, gradient: Array) -> Array:
        if self.config.l2_reg:
            gradient += self.config.l2_reg * self.policy.models[name].get_weights()
        return gradient


class DDPG(ReplayAlgorithm):
    _name = "DDPG"
    _config_class: ClassVar[type[DDPGConfig]] = DDPGConfig
    _policy_class = _DeterministicPolicy
    _noise_setting = "exploration_noise"
    _learner_class = _DeterministicLearner


class TD3(DDPG):
    _name = "TD3"
    _config_class = TD3Config


class ApexDDPG(DDPG):
    _name = "APEX_DDPG"
    _config_class = ApexDDPGConfig
