"""Asynchronous advantage actor-critic (Mnih and others, 2016).

Each worker samples a short fragment and computes its gradient. The learner applies gradients as
they come, and sends the new weights to that worker alone. Nobody waits for anybody else.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raylite.rllib import _rules as rules
from raylite.rllib._actor_critic import ActorCritic, SampleBatch
from raylite.rllib._env_runner import EnvRunner
from raylite.rllib._networks import Adam, Array, RunningMeanStd
from raylite.rllib._policy import State
from raylite.rllib.algorithms.algorithm import Algorithm
from raylite.rllib.algorithms.algorithm_config import AlgorithmConfig

__all__ = ["A3C", "A3CConfig"]


class A3CConfig(AlgorithmConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "num_env_runners": 2,
        "lambda_": 0.95,
        "grad_clip": 0.5,
        "entropy_coeff": 0.01,
        "vf_loss_coeff": 0.5,
        "min_sample_timesteps_per_iteration": 5000,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "lambda_": rules.between(0, 1),
        "entropy_coeff": rules.schedule(rules.between(0)),
        "vf_loss_coeff": rules.between(0),
    }


class _Update(NamedTuple):
    gradient: Array
    version: int  # How many updates the weights had had when the worker got them.
    returns: Array  # The count, mean and variance of the fragment's returns.
    statistics: dict[str, float]


class A3C(Algorithm):
    _name = "A3C"
    _config_class = A3CConfig
    _policy_class = ActorCritic

    def _prepare(self) -> dict[str, State]:
        self._optimizer = Adam(self._policy.model)
        self._version = 0
        return {"adam": self._optimizer.state}

    def _learn(self) -> dict[str, float]:
        entropy_weight = self._now(self.config.entropy_coeff)
        self._env_runners.assign(_work, self._policy.get_state(), self._version, entropy_weight)
        rollout = self._env_runners.next_rollout()
        if rollout is None:
            return {}
        update: _Update = rollout.output
        # With many workers, a gradient was computed at old weights. Shorter steps keep the current
        # weights near the old ones, so that the gradient still holds.
        staleness = self._version - update.version
        rate = self._now(self.config.lr) / math.sqrt(max(1, staleness))
        norm = self._optimizer.apply(update.gradient, rate, self.config.grad_clip)
        self._version += 1
        self._policy.returns.merge(update.returns)
        self._steps_trained += rollout.steps
        self._count(rollout)
        return {**update.statistics, "grad_gnorm": norm, "staleness": staleness, "cur_lr": rate}


def _work(runner: EnvRunner, version: int, entropy_weight: float) -> _Update:
    policy, config = runner.policy, runner.config
    batch = policy.postprocess(runner.sample(config._fragment_length(20)))
    moments = RunningMeanStd.of(batch.returns)
    policy.returns.merge(moments)
    batch = batch._replace(
        observations=policy.preprocess(batch.observations),
        advantages=batch.advantages / policy.returns.deviation,
        returns=policy.standardized(batch.returns),
    )
    gradient, statistics = _gradient(policy, batch, config.vf_loss_coeff, entropy_weight)
    return _Update(gradient, version, moments, statistics)


def _gradient(
    policy: ActorCritic, batch: SampleBatch, value_weight: float, entropy_weight: float
) -> tuple[Array, dict[str, float]]:
    """Differentiate the mean of -A log p + value_weight (V - R)^2 - entropy_weight entropy."""
    distribution, values = policy.read(policy.model.forward(batch.observations), batch.actions)
    errors, share = values - batch.returns, 1 / len(values)
    of_parameters = distribution.gradient(batch.advantages * -share, -entropy_weight * share)
    statistics = {
        "policy_loss": -float((batch.advantages * distribution.log_probability).mean()),
        "vf_loss": float(np.square(errors).mean()),
        "entropy": float(distribution.entropy.mean()),
    }
    return policy.backward(of_parameters, errors * (2 * value_weight * share)), statistics
