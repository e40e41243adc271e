"""Proximal policy optimisation (Schulman and others, 2017).

All workers sample with the same weights. The learner then takes several passes over their steps,
with a loss that stops rewarding a change of an action's probability beyond `clip_param`.
_on_policy.py has that loop, and the loss's terms for the value and the entropy.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from raylite._base.validators import flag, optional
from raylite.rllib import _rules as rules
from raylite.rllib._actor_critic import ActorCritic, SampleBatch
from raylite.rllib._distributions import Distribution
from raylite.rllib._networks import Array
from raylite.rllib._policy import State
from raylite.rllib._settings import Settings, value_at
from raylite.rllib.algorithms._on_policy import BatchConfig, Loss, OnPolicy, Statistics

__all__ = ["PPO", "PPOConfig"]


class ProximalConfig(BatchConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "clip_param": 0.2,
        "use_kl_loss": None,
        "kl_coeff": None,
        "kl_target": 0.01,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "clip_param": rules.schedule(rules.between(0)),
        "use_kl_loss": optional(flag),
        "kl_coeff": optional(rules.between(0)),
        "kl_target": rules.above_zero,
    }


class PPOConfig(ProximalConfig):
    # Where episodes have one length, the copies keep in step. A round that sees only one phase of
    # them unlearns the others, so each copy takes 256 steps.
    _ENVS_IN_ALL = 8
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "train_batch_size": 2048,
        "minibatch_size": 256,
        "num_epochs": 10,
        "entropy_coeff": 0.0,
    }


class ProximalLoss(Loss):
    """The term for the policy is this, where r is an action's new probability over its old:

    -min(r A, clip(r, 1 - clip_param, 1 + clip_param) A) + kl_weight KL(old, new)
    """

    def __init__(self, policy: ActorCritic, steps: int, kl_weight: float) -> None:
        super().__init__(policy, steps)
        self._clip, self._kl_weight = value_at(policy.config.clip_param, steps), kl_weight

    def scaled(self, batch: SampleBatch) -> SampleBatch:
        advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        return batch._replace(
            advantages=advantages, returns=self.policy.standardized(batch.returns)
        )

    def _of_parameters(
        self, now: Distribution, batch: SampleBatch, share: float, statistics: Statistics | None
    ) -> Array:
        gain = np.exp(now.log_probability - batch.log_probabilities) * batch.advantages
        # The clipped term is the lesser, and so the slope is zero, where the gain is above this.
        ceiling = batch.advantages + self._clip * np.abs(batch.advantages)
        of_logs = np.where(gain > ceiling, 0, gain) * -share
        gradient = now.gradient(of_logs, -self._entropy_weight * share)
        if self._kl_weight or statistics is not None:
            kl, of_kl = now.divergence(self.policy.distribution(batch.parameters, batch.actions))
            gradient += of_kl * (self._kl_weight * share)
        if statistics is not None:
            statistics.update(
                policy_loss=-float(np.minimum(gain, ceiling).mean()),
                mean_kl_loss=float(kl.mean()),
                kl=float(kl.mean()),
                cur_kl_coeff=self._kl_weight,
            )
        return gradient


class Proximal(OnPolicy):
    """Learns with that loss, and adapts the KL penalty's weight to keep KL near `kl_target`."""

    def _prepare(self) -> dict[str, State]:
        self._kl_scales = {key: np.ones(1) for key in self._trained}
        return {**super()._prepare(), "kl_scale": self._kl_scales}

    def _loss(self, key: str) -> Loss:
        policy = self._policies[key]
        weight = _kl_coeff(policy.config) * float(self._kl_scales[key][0])
        return ProximalLoss(policy, self._steps_sampled, weight)

    def _optimize(self, key: str, batch: SampleBatch, epochs: int) -> Statistics:
        statistics, config = super()._optimize(key, batch, epochs), self._policies[key].config
        if _kl_coeff(config):
            excess = statistics[f"{self._policies.prefix(key)}mean_kl_loss"] / config.kl_target
            scale = self._kl_scales[key]
            scale *= 1.5 if excess > 2 else 0.5 if excess < 0.5 else 1
            scale.clip(1e-6, 1e6, scale)  # So that it can come back.
        return statistics


def _kl_coeff(config: Settings) -> float:
    """Either setting turns the penalty on, unless `use_kl_loss` is False."""
    if config.kl_coeff is None:
        return 0.2 if config.use_kl_loss else 0.0
    return 0.0 if config.use_kl_loss is False else float(config.kl_coeff)


class PPO(Proximal):
    _name = "PPO"
    _config_class = PPOConfig
