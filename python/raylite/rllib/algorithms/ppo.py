"""Proximal policy optimisation (Schulman and others, 2017).

All workers sample with the same weights. The learner then takes several passes over their steps,
with a loss that stops rewarding a change of an action's probability beyond `clip_param`.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from raylite._base.validators import optional
from raylite.rllib import _rules as rules
from raylite.rllib._actor_critic import ActorCritic, SampleBatch
from raylite.rllib._env_runner import EnvRunner
from raylite.rllib._networks import Adam, Array, RunningMeanStd
from raylite.rllib._policy import State
from raylite.rllib.algorithms.algorithm import Algorithm
from raylite.rllib.algorithms.algorithm_config import AlgorithmConfig

__all__ = ["PPO", "PPOConfig"]


class PPOConfig(AlgorithmConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "lambda_": 0.95,
        "grad_clip": 0.5,
        "train_batch_size": 1024,
        "minibatch_size": 256,
        "num_epochs": 10,
        "clip_param": 0.2,
        "entropy_coeff": 0.0,
        "vf_loss_coeff": 0.5,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "train_batch_size": rules.count(1),
        "minibatch_size": optional(rules.count(1)),
        "num_epochs": rules.count(1),
        "lambda_": rules.between(0, 1),
        "clip_param": rules.schedule(rules.between(0)),
        "entropy_coeff": rules.schedule(rules.between(0)),
        "vf_loss_coeff": rules.between(0),
    }


class PPO(Algorithm):
    _name = "PPO"
    _config_class = PPOConfig
    _policy_class = ActorCritic

    def _prepare(self) -> dict[str, State]:
        self._optimizer = Adam(self._policy.model)
        return {"adam": self._optimizer.state}

    def _learn(self) -> dict[str, float]:
        config, wanted = self.config, self.config.train_batch_size
        length = config._fragment_length(math.ceil(wanted / config._env_count))
        state, rollouts = self._policy.get_state(), list[Any]()
        while sum(rollout.steps for rollout in rollouts) < wanted:
            self._env_runners.assign(_sample, state, length)
            rollouts += self._env_runners.all_rollouts()
        columns = zip(*(rollout.output for rollout in rollouts), strict=True)
        statistics = self._optimize(SampleBatch(*map(np.concatenate, columns)))
        for rollout in rollouts:  # After the update, since counting changes the observation filter.
            self._count(rollout)
        return statistics

    def _optimize(self, batch: SampleBatch) -> dict[str, float]:
        config, policy, count = self.config, self._policy, len(batch.actions)
        rate, clip = self._now(config.lr), self._now(config.clip_param)
        weights = config.vf_loss_coeff, self._now(config.entropy_coeff)
        policy.returns.merge(RunningMeanStd.of(batch.returns))
        batch = batch._replace(
            advantages=(batch.advantages - batch.advantages.mean())
            / (batch.advantages.std() + 1e-8),
            returns=policy.standardized(batch.returns),
        )
        is_large = policy.spaces.has_images  # Preprocessed, images take four times the memory.
        if not is_large:
            batch = batch._replace(observations=policy.preprocess(batch.observations))
        parts = max(1, count // (config.minibatch_size or count))
        statistics: dict[str, float] = {}
        for epoch in range(config.num_epochs):
            order = self._rng.permutation(count) if parts > 1 else None
            for number in range(parts):
                part = batch if order is None else _rows(batch, order[number::parts])
                if is_large:
                    part = part._replace(observations=policy.preprocess(part.observations))
                is_last = (epoch, number) == (config.num_epochs - 1, parts - 1)
                gradient = _gradient(policy, part, clip, *weights, statistics if is_last else None)
                norm = self._optimizer.apply(gradient, rate, config.grad_clip)
        self._steps_trained += count
        return {**statistics, "grad_gnorm": norm, "cur_lr": rate}


def _sample(runner: EnvRunner, length: int) -> SampleBatch:
    return runner.policy.postprocess(runner.sample(length))  # type: ignore[no-any-return]


def _rows(batch: SampleBatch, rows: Array) -> SampleBatch:
    return SampleBatch(*[column.take(rows, 0) for column in batch])


def _gradient(
    policy: ActorCritic,
    batch: SampleBatch,
    clip: float,
    value_weight: float,
    entropy_weight: float,
    statistics: dict[str, float] | None = None,
) -> Array:
    """Differentiate the mean of this, where r is an action's new probability over its old:

    -min(r A, clip(r, 1 - clip, 1 + clip) A) + value_weight (V - R)^2 - entropy_weight entropy
    """
    distribution, values = policy.read(policy.model.forward(batch.observations), batch.actions)
    change = distribution.log_probability - batch.log_probabilities
    ratio = np.exp(change)
    gain = ratio * batch.advantages
    # The clipped term is the lesser, and so the slope is zero, where the gain is above this.
    ceiling = batch.advantages + clip * np.abs(batch.advantages)
    errors, share = values - batch.returns, 1 / len(ratio)
    if statistics is not None:
        statistics.update(
            policy_loss=-float(np.minimum(gain, ceiling).mean()),
            vf_loss=float(np.square(errors).mean()),
            entropy=float(distribution.entropy.mean()),
            mean_kl_loss=float((ratio - 1 - change).mean()),
        )
    of_logs = np.where(gain > ceiling, 0, gain) * -share
    of_parameters = distribution.gradient(of_logs, -entropy_weight * share)
    return policy.backward(of_parameters, errors * (2 * value_weight * share))
