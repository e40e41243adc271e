"""Soft actor-critic (Haarnoja and others, 2018), also for Discrete actions (Christodoulou, 2019).

The policy earns rewards plus alpha times its entropy. Alpha is learnt, so that the entropy stays
near `target_entropy`. _apex.py has the loop.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from raylite._base.validators import flag, optional
from raylite.rllib import _exploration, models
from raylite.rllib import _rules as rules
from raylite.rllib._networks import Array, Constant, Model, side_by_side
from raylite.rllib._returns import Transitions
from raylite.rllib.algorithms._apex import Learner, ReplayAlgorithm
from raylite.rllib.algorithms._critics import NAMES, CriticPolicy
from raylite.rllib.algorithms._replay_config import RATE, ReplayConfig

__all__ = ["SAC", "SACConfig"]

_LEAST_LOG_STD, _MOST_LOG_STD = -20.0, 2.0
_LAYER_KEYS = {"hidden_layer_sizes": "fcnet_hiddens", "hidden_activation": "fcnet_activation"}
_RATES = {
    "actor_learning_rate": "actor_lr",
    "critic_learning_rate": "critic_lr",
    "entropy_learning_rate": "alpha_lr",
}


def _model(name: str, value: Any) -> rules.Converted:
    rules.mapping(name, value)
    given = {_LAYER_KEYS.get(key, key): part for key, part in value.items()}
    checked = SACConfig._checked_model(name, given)
    if "custom_model" in checked:  # A model's name means nothing in another process.
        checked["custom_model"] = models._resolve(checked["custom_model"])
    return rules.Converted(checked)


def _rates(name: str, value: Any) -> rules.Implied:
    checked = rules.parts(name, value, dict.fromkeys(_RATES, RATE))
    return rules.Implied({_RATES[key]: rate for key, rate in checked.items()})


class SACConfig(ReplayConfig):
    _INTENSITY = 64
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "gamma": 0.98,
        "lr": 3e-3,
        "actor_lr": None,
        "critic_lr": None,
        "alpha_lr": None,
        "initial_alpha": 1.0,
        "target_entropy": "auto",
        "twin_q": True,
        "policy_model_config": {},
        "q_model_config": {},
        "prioritized_replay_alpha": 0.0,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "actor_lr": RATE,
        "critic_lr": RATE,
        "alpha_lr": RATE,
        "optimization": _rates,
        # RLlib's SAC wants an `lr` of None beside the three rates.
        "lr": lambda name, value: rules.Implied({}) if value is None else RATE(name, value),
        "initial_alpha": rules.above_zero,
        "target_entropy": optional(rules.unless(("auto",), rules.between(-math.inf))),
        "twin_q": flag,
        "policy_model_config": _model,
        "q_model_config": _model,
        "exploration_config": _exploration.rule("StochasticSampling"),
    }
    _SPELLINGS: ClassVar[dict[str, str]] = {
        "optimization_config": "optimization",
        "policy_model": "policy_model_config",
        "Q_model": "q_model_config",
    }


class _SoftPolicy(CriticPolicy):
    """For a Box, the actor gives means and then log deviations, and an action is tanh of a draw.

    For Discrete actions, the actor gives logits, and a critic gives the value of every action.
    """

    def build(self) -> dict[str, Model]:
        config, size = self.config, self.spaces.action_size
        self.require_plain_model("SAC")
        of_actor, of_critics = config.policy_model_config, config.q_model_config
        if self.spaces.is_discrete:
            self.actor = self.new_model(size, 0.01, settings=of_actor)
            names = NAMES[: 1 + config.twin_q]
            self.critics = {name: self.new_model(size, 0.1, settings=of_critics) for name in names}
            self.squashes = False
        else:
            self.require_bounded_box("SAC")
            self.actor = self.new_model(2 * size, 0.01, settings=of_actor)
            self.build_critics(of_critics)
        self.log_alpha = Constant(1)
        self.log_alpha.set_weights(np.log([config.initial_alpha]))
        return {"actor": self.actor, **self.critics, "log_alpha": self.log_alpha}

    @property
    def alpha(self) -> float:
        return math.exp(self.log_alpha.get_weights()[0])

    def target_entropy(self, inputs: Array) -> float:
        """By default it follows a mask, since alpha grows without bound if it is out of reach."""
        if self.config.target_entropy not in ("auto", None):
            return float(self.config.target_entropy)
        if not self.spaces.is_discrete:
            return -self._size
        is_allowed = self.masked(np.zeros((1, self._size), np.float32), inputs) == 0
        return 0.5 * float(np.log(is_allowed.sum(1)).mean())

    def distribution_inputs(self, inputs: Array) -> Array:
        outputs = self.actor.predict(inputs)
        return self.masked(outputs, inputs) if self.spaces.is_discrete else outputs

    def explore(self, inputs: Array, rng: np.random.Generator, noise: Array) -> Array:
        is_random = noise[0] == _exploration.RANDOM
        if self.spaces.is_discrete:
            logits = self.actor.predict(inputs) * (not is_random)
            return np.asarray(self.masked(logits + rng.gumbel(size=logits.shape), inputs).argmax(1))
        if is_random:
            return self.random_actions(len(inputs), rng)
        return _Draw(self.actor.predict(inputs), rng).actions

    def _least(self, inputs: Array) -> Array:
        return np.asarray(np.minimum.reduce([c.predict(inputs) for c in self.critics.values()]))

    def targets(self, batch: Transitions, target: _SoftPolicy, rng: np.random.Generator) -> Array:
        outputs = self.distribution_inputs(batch.successors)
        if self.spaces.is_discrete:
            logs = _exploration.log_softmax(outputs)
            later = (np.exp(logs) * (target._least(batch.successors) - self.alpha * logs)).sum(1)
        else:
            draw = _Draw(outputs, rng)
            later = target.values(batch.successors, draw.actions) - self.alpha * draw.logs
        return np.asarray(batch.rewards + batch.discounts * later)

    def errors(self, batch: Transitions, rng: np.random.Generator) -> Array:
        if self.spaces.is_discrete:
            values = self._least(batch.observations)[np.arange(len(batch.actions)), batch.actions]
        else:
            values = self.values(batch.observations, batch.actions)
        return np.asarray(values - self.targets(batch, self, rng))

    def critic_gradients(
        self, batch: Transitions, weights: Array, targets: Array
    ) -> tuple[dict[str, Array], Array, float]:
        if not self.spaces.is_discrete:
            return super().critic_gradients(batch, weights, targets)
        is_taken, gradients = np.arange(self.spaces.action_size) == batch.actions[:, None], {}
        for name, critic in self.critics.items():
            errors = critic.forward(batch.observations)[is_taken] - targets
            loss, of_values = self.loss(errors, weights)
            gradients[name] = critic.backward(is_taken * of_values[:, None])
        return gradients, errors, loss

    def actor_gradient(self, inputs: Array, rng: np.random.Generator) -> tuple[Array, float, float]:
        """Differentiate the mean of alpha log p - Q. Return also the entropy and the mean of Q."""
        outputs, alpha, share = self.actor.forward(inputs), self.alpha, 1 / len(inputs)
        if self.spaces.is_discrete:
            logs, values = (
                _exploration.log_softmax(self.masked(outputs, inputs)),
                self._least(inputs),
            )
            chances = np.exp(logs)
            costs = chances * (alpha * logs - values)
            of_outputs = costs - chances * costs.sum(1, keepdims=True)
            logs, values = chances * logs, chances * values
        else:
            draw = _Draw(outputs, rng)
            values, slopes = self.slopes(inputs, draw.actions)
            of_means = 2 * alpha * draw.actions - slopes * (1 - draw.actions * draw.actions)
            of_outputs = side_by_side([of_means, (of_means * draw.offsets - alpha) * draw.is_free])
            logs = draw.logs
        gradient = self.actor.backward(of_outputs * share)
        return gradient, -float(logs.sum()) * share, float(values.sum()) * share


class _Draw:
    """Actions that are tanh of a Gaussian draw, and the log of each one's density."""

    def __init__(self, outputs: Array, rng: np.random.Generator) -> None:
        size = outputs.shape[1] // 2
        log_stds = np.minimum(np.maximum(outputs[:, size:], _LEAST_LOG_STD), _MOST_LOG_STD)
        noise = rng.standard_normal(log_stds.shape, np.float32)
        self.is_free = log_stds == outputs[:, size:]
        self.offsets = np.exp(log_stds) * noise
        drawn = outputs[:, :size] + self.offsets
        self.actions: Array = np.tanh(drawn)
        # The log of tanh's slope is 2 (log 2 - log(e^u + e^-u)), which cannot underflow.
        logs = 2 * np.logaddexp(drawn, -drawn) - 0.5 * noise * noise - log_stds
        self.logs = logs.sum(1) - size * math.log(4 * math.sqrt(2 * math.pi))


class _SoftLearner(Learner):
    def has_target(self, name: str) -> bool:
        return name in NAMES

    def update(self, batch: Transitions, weights: Array) -> tuple[Array, dict[str, float]]:
        config, policy = self.config, self.policy
        targets = policy.targets(batch, self.target, self.rng)
        gradients, errors, loss = policy.critic_gradients(batch, weights, targets)
        for name, gradient in gradients.items():
            self.apply(name, gradient, config.critic_lr)
        gradient, entropy, mean_q = policy.actor_gradient(batch.observations, self.rng)
        self.apply("actor", gradient, config.actor_lr)
        excess = np.full(1, entropy - policy.target_entropy(batch.observations), np.float32)
        self.apply("log_alpha", excess, config.alpha_lr)
        statistics = {"critic_loss": loss, "mean_q": mean_q, "entropy": entropy}
        return errors, {**statistics, "alpha_value": policy.alpha}


class SAC(ReplayAlgorithm):
    _name = "SAC"
    _config_class = SACConfig
    _policy_class = _SoftPolicy
    _learner_class = _SoftLearner
