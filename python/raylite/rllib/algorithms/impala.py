"""IMPALA (Espeholt and others, 2018): workers sample while the learner learns.

A worker's weights are a few updates old by the time that its steps arrive. V-trace corrects for
that, by the ratio of each action's probability now to its probability then.
"""

from __future__ import annotations

from collections import deque
from typing import Any, ClassVar

import numpy as np

from raylite._base.validators import flag, refused
from raylite.rllib import _rules as rules
from raylite.rllib._actor_critic import ActorCritic, SampleBatch
from raylite.rllib._env_runner import EnvRunner, Fragment
from raylite.rllib._networks import Array
from raylite.rllib._policy import State
from raylite.rllib._returns import v_trace
from raylite.rllib.algorithms._on_policy import BatchConfig, OnPolicy, Statistics

__all__ = ["IMPALA", "IMPALAConfig", "Impala", "ImpalaConfig"]

_NO_REPLAY = "To learn from a step more than once, raise num_epochs."


class IMPALAConfig(BatchConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "num_env_runners": 2,
        "train_batch_size": 256,
        "vtrace": True,
        "vtrace_clip_rho_threshold": 1.0,
        "vtrace_clip_pg_rho_threshold": 1.0,
        "broadcast_interval": 1,
        "minibatch_buffer_size": 1,
        "min_sample_timesteps_per_iteration": 5000,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "vtrace": flag,
        "vtrace_clip_rho_threshold": rules.above_zero,
        "vtrace_clip_pg_rho_threshold": rules.above_zero,
        "vtrace_drop_last_ts": refused(
            "A fragment's last step bootstraps, so none is lost.", False
        ),
        "broadcast_interval": rules.count(1),
        "minibatch_buffer_size": rules.count(1),
        "replay_ratio": refused(_NO_REPLAY, 0, 0.0),
        "replay_proportion": refused(_NO_REPLAY, 0, 0.0),
        "replay_buffer_num_slots": refused(_NO_REPLAY, 0),
        "opt_type": refused("The optimiser is Adam.", "adam"),
    }
    _SPELLINGS: ClassVar[dict[str, str]] = {
        "circular_buffer_num_batches": "minibatch_buffer_size",
        "circular_buffer_iterations_per_batch": "num_epochs",
    }


class IMPALA(OnPolicy):
    _name = "IMPALA"
    _config_class: ClassVar[type[IMPALAConfig]] = IMPALAConfig

    def _prepare(self) -> dict[str, State]:
        self._forget()
        return super()._prepare()

    def _forget(self) -> None:
        self._arrived: list[Any] = []
        self._waiting: deque[tuple[dict[str, SampleBatch], int]] = deque()  # With passes taken.
        self._broadcast: State | None = None
        self._batches = 0

    def _learn(self) -> Statistics:
        config = self.config
        self._assign()
        if (rollout := self._env_runners.next_rollout()) is None:
            return {}
        self._count(rollout)
        self._arrived.append(rollout)
        if (steps := sum(each.steps for each in self._arrived)) < config.train_batch_size:
            return {}
        if config.num_env_runners:
            self._assign()  # The idle worker samples while the learner learns.
        outputs, self._arrived = [each.output for each in self._arrived], []
        batches = [{k: self._corrected(self._policies[k], *o[k]) for k in o} for o in outputs]
        self._waiting.append((self._gathered(batches), 0))
        self._steps_trained += steps
        self._batches += 1
        if self._batches % config.broadcast_interval == 0:
            self._broadcast = None
        return self._take_passes()

    def _take_passes(self) -> Statistics:
        """Pass over the latest `minibatch_buffer_size` batches in turn, until one is used up."""
        statistics: Statistics = {}
        while len(self._waiting) >= self.config.minibatch_buffer_size:
            batches, passes = self._waiting.popleft()
            for key, batch in batches.items():
                statistics |= self._optimize(key, batch, 1)
            left = {
                k: b for k, b in batches.items() if self._policies[k].config.num_epochs > passes + 1
            }
            if left:
                self._waiting.append((left, passes + 1))
        return statistics

    def _assign(self) -> None:
        self._broadcast = self._broadcast or self._policies.get_state()
        self._env_runners.assign(_sample, self._broadcast)

    def _corrected(self, policy: ActorCritic, fragment: Fragment, then: Array) -> SampleBatch:
        """Work out targets for the current policy. `then` are the worker's log-probabilities."""
        config = policy.config
        parameters, now, values = policy.assess(fragment)
        ratios = np.exp(np.minimum(now - then, 20)) if config.vtrace else np.ones_like(now)
        lambda_, most = config.lambda_ if config.use_gae else 1.0, config.vtrace_clip_rho_threshold
        gaps, gains = v_trace(fragment, values, ratios, config.gamma, lambda_, most)
        gains = gains.ravel() * np.minimum(ratios, config.vtrace_clip_pg_rho_threshold)
        logs, returns = self._reference(now, then), gaps.ravel() + values[: len(now)]
        return policy.as_batch(fragment, parameters, logs, gains, returns)

    def _reference(self, now: Array, then: Array) -> Array:
        """Return the log-probabilities that a loss with ratios should take as the old ones."""
        return now

    def cleanup(self) -> None:
        super().cleanup()
        self._forget()


def _sample(runner: EnvRunner) -> dict[str, tuple[Fragment, Array]]:
    fragments = runner.sample_all(runner.config._fragment_length(16))
    return {key: (each, runner.policies[key].assess(each)[1]) for key, each in fragments.items()}


Impala, ImpalaConfig = IMPALA, IMPALAConfig
