"""Asynchronous advantage actor-critic (Mnih and others, 2016).

Each worker samples a short fragment and computes its gradient. The learner applies gradients as
they come, and sends the new weights to that worker alone. Nobody waits for anybody else.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar, NamedTuple

from raylite.rllib._env_runner import EnvRunner
from raylite.rllib._networks import Array, RunningMeanStd
from raylite.rllib.algorithms._on_policy import Loss, OnPolicy, OnPolicyConfig, Statistics
from raylite.rllib.algorithms.algorithm import Algorithm

__all__ = ["A3C", "A3CConfig"]


class A3CConfig(OnPolicyConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "num_env_runners": 2,
        "min_sample_timesteps_per_iteration": 5000,
    }


class _Update(NamedTuple):
    gradient: Array
    returns: Array  # The count, mean and variance of the fragment's returns.
    statistics: Statistics


class A3C(OnPolicy):
    _name = "A3C"
    _config_class = A3CConfig
    _changeable = Algorithm._changeable  # The workers have the loss.
    _version = 0  # How many updates the weights have had.

    def _learn(self) -> Statistics:
        state = self._policies.get_state()
        self._env_runners.assign(_work, state, self._version, self._steps_sampled)
        rollout = self._env_runners.next_rollout()
        if rollout is None:
            return {}
        version, updates = rollout.output
        staleness, statistics = self._version - version, {}
        for key, update in updates.items():
            policy = self._policies[key]
            # With many workers, a gradient was computed at old weights. Shorter steps keep the
            # current weights near the old ones, so that the gradient still holds.
            rate = self._now(policy.config.lr) / math.sqrt(max(1, staleness))
            norm = self._optimizers[key].apply(update.gradient, rate, policy.config.grad_clip)
            policy.returns.merge(update.returns)
            own = {**update.statistics, "grad_gnorm": norm, "staleness": staleness, "cur_lr": rate}
            statistics.update({self._policies.prefix(key) + name: own[name] for name in own})
        self._version += 1
        self._steps_trained += rollout.steps
        self._count(rollout)
        return statistics


def _work(runner: EnvRunner, version: int, steps: int) -> tuple[int, dict[str, _Update]]:
    updates = {}
    for key, fragment in runner.sample_all(runner.config._fragment_length(20)).items():
        policy, statistics = runner.policies[key], Statistics()
        batch, loss = policy.postprocess(fragment), Loss(policy, steps)
        moments = RunningMeanStd.of(batch.returns)
        policy.returns.merge(moments)
        batch = loss.scaled(batch).rows(policy.sequences(len(batch.actions)).ravel())
        inputs = policy.preprocess(batch.observations, batch.memory)
        updates[key] = _Update(loss.gradient(inputs, batch, statistics), moments, statistics)
    return version, updates
