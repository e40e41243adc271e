"""Deep Q-learning (Mnih and others, 2015), with the additions of Rainbow (Hessel and others, 2018).

Those are double Q-learning, a dueling head, distributions of returns and noisy layers. `ApexDQN` is
the same learner, fed by workers. _apex.py has the loop of both.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np

from raylite._base.validators import flag, optional
from raylite.rllib import _exploration
from raylite.rllib import _rules as rules
from raylite.rllib._env_runner import Fragment
from raylite.rllib._exploration import log_softmax, shifted
from raylite.rllib._networks import Array, Constant, Model, side_by_side
from raylite.rllib._returns import Transitions
from raylite.rllib.algorithms._apex import Learner, ReplayAlgorithm, ValuePolicy
from raylite.rllib.algorithms._replay_config import APEX_DEFAULTS, ReplayConfig

__all__ = ["DQN", "ApexDQN", "ApexDQNConfig", "DQNConfig"]

_RULED_OUT = -1e8


class DQNConfig(ReplayConfig):
    _INTENSITY = 16
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "double_q": True,
        "dueling": True,
        # Huber's loss discounts the rare, large errors of episodes' ends. With a target that moves
        # often, values then grow without bound.
        "use_huber": False,
        "hiddens": None,
        "num_atoms": 1,
        "v_min": -10.0,
        "v_max": 10.0,
        "noisy": False,
        "sigma0": 0.5,
        "epsilon": [[0, 1.0], [20_000, 0.02]],
        "target_network_update_freq": 512,
        "tau": 1.0,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "double_q": flag,
        "dueling": flag,
        "hiddens": optional(rules.sizes),
        "num_atoms": rules.count(1),
        "v_min": rules.between(-math.inf),
        "v_max": rules.between(-math.inf),
        "noisy": flag,
        "sigma0": rules.between(0),
        "epsilon": rules.schedule(rules.between(0, 1)),
        "exploration_config": _exploration.rule("EpsilonGreedy", "SoftQ", "ParameterNoise"),
    }

    def validate(self) -> None:
        super().validate()
        if self.v_min >= self.v_max:
            raise ValueError(
                f"v_min must be below v_max, and {self.v_min} is not below {self.v_max}."
            )


class ApexDQNConfig(DQNConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        **APEX_DEFAULTS,
        "epsilon": 0.4,
        "target_network_update_freq": 8192,
    }


class _QPolicy(ValuePolicy):
    """A dueling model's outputs are each action's advantage, and then the state's value.

    With `num_atoms` above 1, each of those is that many logits, of returns from v_min to v_max.
    """

    is_deterministic = True

    def build(self) -> dict[str, Model]:
        config = self.config
        if not self.spaces.is_discrete:
            raise ValueError("DQN needs Discrete actions. For a Box, use SAC, TD3 or PPO.")
        is_plain = not (config.dueling or config.hiddens or config.num_atoms > 1)
        if self._joint is not None and not is_plain:
            raise ValueError(
                "A TorchModelV2 gives DQN the actions' values itself. Set "
                "dueling=False, and leave out hiddens and num_atoms."
            )
        later = config.model["post_fcnet_hiddens"]
        if config.hiddens is not None:
            later = [*(later or ()), *config.hiddens]
        elif later is None and config.model["fcnet_activation"] == "linear":
            later = [256]  # RLlib's default, on which its files rely: values are rarely linear.
        outputs = (self.spaces.action_size + config.dueling) * config.num_atoms
        self.actor = self.new_model(outputs, 0.1, settings={"post_fcnet_hiddens": later})
        self.atoms = np.linspace(config.v_min, config.v_max, config.num_atoms, dtype=np.float32)
        self._options = _exploration.options_of(config)
        self._deviation = self._options.get("initial_stddev")  # Of ParameterNoise.
        if not config.noisy:
            return {"q": self.actor}
        self._noise = _exploration.WeightNoise(self.actor)
        self.deviations = Constant(len(self.actor.get_weights()))
        self.deviations.set_weights(self._noise.first_deviations(config.sigma0))
        return {"q": self.actor, "q_deviations": self.deviations}

    def _combined(self, outputs: Array) -> Array:
        """Return (samples, actions, atoms), with any dueling head folded in."""
        blocks = outputs.reshape(len(outputs), -1, len(self.atoms))
        if not self.config.dueling:
            return blocks
        gains = blocks[:, :-1]
        return np.asarray(gains + blocks[:, -1:] - gains.sum(1, keepdims=True) / gains.shape[1])

    def _values(self, combined: Array, inputs: Array) -> Array:
        if len(self.atoms) == 1:
            return self.masked(combined[:, :, 0], inputs)
        return self.masked(np.exp(log_softmax(combined)) @ self.atoms, inputs)

    def distribution_inputs(self, inputs: Array) -> Array:
        """Return the value of each action."""
        return self._values(self._combined(self.actor.predict(inputs)), inputs)

    def exploit(self, inputs: Array) -> Array:
        return np.asarray(self.distribution_inputs(inputs).argmax(1))

    def explore(self, inputs: Array, rng: np.random.Generator, noise: Array) -> Array:
        values = self.distribution_inputs(inputs)
        # Both a mask and a custom model rule an action out by giving it a very low value.
        drawn = np.where(values > _RULED_OUT, rng.gumbel(size=values.shape), values)
        if self._options["type"] == "SoftQ":
            values = values / self._options["temperature"] + drawn
        is_random = rng.random(len(inputs)) < noise
        return np.asarray(np.where(is_random[:, None], drawn, values).argmax(1))

    def draw_noise(self, rng: np.random.Generator) -> tuple[Array, Array] | tuple[None, None]:
        """Return unit noise for the weights of noisy layers, and the shift that it gives them."""
        if not self.config.noisy:
            return None, None
        unit = self._noise.draw(rng)
        return unit, unit * self.deviations.get_weights()

    def perturbed(self, rng: np.random.Generator) -> AbstractContextManager[None]:
        self._shift = self.draw_noise(rng)[1]
        if self._deviation is not None:
            size = len(self.actor.get_weights())
            self._shift = self._deviation * rng.standard_normal(size, np.float32)
        return shifted(self.actor, self._shift)

    def adapt(self, fragment: Fragment, noise: Array) -> None:
        """ParameterNoise keeps the policy as far from itself as epsilon would (Plappert, 2018)."""
        if self._deviation is None:
            return
        inputs, epsilon = self.preprocess(fragment.observations), min(1.0, noise[0])
        with shifted(self.actor, self._shift):
            noisy = log_softmax(self.distribution_inputs(inputs))
        plain = log_softmax(self.distribution_inputs(inputs))
        limit = -math.log(1 - epsilon + epsilon / self.spaces.action_size)
        is_near = (np.exp(plain) * (plain - noisy)).sum(1).mean() <= limit
        self._deviation *= 1.1 if is_near else 1 / 1.1

    def targets(self, batch: Transitions, target: _QPolicy) -> Array:
        """Return (samples, atoms): each sample's value, or the chances of its returns."""
        combined = target._combined(target.actor.predict(batch.successors))
        if self.config.double_q and target is not self:
            # This policy chooses the action, and the target policy gives its value.
            best = self.exploit(batch.successors)
        else:
            best = self._values(combined, batch.successors).argmax(1)
        later = combined[np.arange(len(best)), best]
        rewards, discounts, atoms = batch.rewards[:, None], batch.discounts[:, None], self.atoms
        if len(atoms) == 1:
            return np.asarray(rewards + discounts * later)
        # Each atom moves to its new return, and its chance is split between the two nearest.
        places = ((rewards + discounts * atoms - atoms[0]) / (atoms[1] - atoms[0])).clip(
            0, len(atoms) - 1
        )
        below = np.minimum(places.astype(np.intp), len(atoms) - 2)
        chances, slots = (
            np.exp(log_softmax(later)),
            below + len(atoms) * np.arange(len(best))[:, None],
        )
        above = chances * (places - below)
        moved = np.bincount(slots.ravel(), (chances - above).ravel(), later.size)
        moved += np.bincount(slots.ravel() + 1, above.ravel(), later.size)
        return moved.reshape(later.shape).astype(np.float32)

    def _compare(self, outputs: Array, actions: Array, targets: Array) -> tuple[Array, Array]:
        """Return the outputs for these actions, and their errors or their cross-entropies."""
        chosen = self._combined(outputs)[np.arange(len(actions)), actions]
        if len(self.atoms) == 1:
            return chosen, (chosen - targets)[:, 0]
        logs = log_softmax(chosen)
        return np.exp(logs), -(targets * logs).sum(1)

    def errors(self, batch: Transitions, rng: np.random.Generator) -> Array:
        outputs = self.actor.predict(batch.observations)
        return self._compare(outputs, batch.actions, self.targets(batch, self))[1]

    def gradient(
        self, batch: Transitions, weights: Array, target: _QPolicy
    ) -> tuple[Array, Array, dict[str, float]]:
        """Differentiate the weighted mean of the loss. Return also the errors."""
        targets, size, count = self.targets(batch, target), self.spaces.action_size, len(weights)
        outputs = self.actor.forward(batch.observations)
        chosen, errors = self._compare(outputs, batch.actions, targets)
        if len(self.atoms) == 1:
            loss, of_values = self.loss(errors, weights)
            of_chosen, values = of_values[:, None], chosen
        else:
            loss, values = float(np.dot(errors, weights)) / count, chosen @ self.atoms
            of_chosen = (chosen - targets) * (weights / count)[:, None]
        shares = np.arange(size) == batch.actions[:, None]
        if self.config.dueling:
            shares = side_by_side([shares - np.float32(1 / size), np.ones((count, 1), np.float32)])
        of_outputs = (shares[:, :, None] * of_chosen[:, None]).reshape(count, -1)
        statistics = {"total_loss": loss, "mean_q": float(values.sum()) / count}
        return self.actor.backward(of_outputs), errors, statistics


class _QLearner(Learner):
    def update(self, batch: Transitions, weights: Array) -> tuple[Array, dict[str, float]]:
        policy, target = self.policy, self.target
        unit, shift = policy.draw_noise(self.rng)
        with shifted(policy.actor, shift), shifted(target.actor, target.draw_noise(self.rng)[1]):
            gradient, errors, statistics = policy.gradient(batch, weights, target)
        if unit is not None:
            self.apply("q_deviations", gradient * unit)
        return errors, {**statistics, "grad_gnorm": self.apply("q", gradient)}


class DQN(ReplayAlgorithm):
    _name = "DQN"
    _config_class: ClassVar[type[DQNConfig]] = DQNConfig
    _policy_class = _QPolicy
    _noise_setting = "epsilon"
    _learner_class = _QLearner


class ApexDQN(DQN):
    _name = "APEX"
    _config_class = ApexDQNConfig
