"""Ape-X (Horgan and others, 2018): the loop that DQN and DDPG share.

Workers explore, each environment with its own amount of noise. They work out n-step transitions
and first priorities, and send them straight to a replay shard. The learner draws from the shards.
With no workers, the same loop over one local buffer is the plain algorithm.

The learner takes a worker's rollout only after the updates that the previous rollout earned. So
`training_intensity` holds whatever the number of workers and the speed of the machines.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

import raylite
from raylite._base.validators import flag, optional
from raylite.rllib import _rules as rules
from raylite.rllib._env_runner import EnvRunner, Episode
from raylite.rllib._env_runner_group import WORKER_LOST_ERRORS, LocalEnvRunnerGroup
from raylite.rllib._networks import Array
from raylite.rllib._policy import Policy, State
from raylite.rllib._replay import Buffer, Shards
from raylite.rllib._returns import Transitions, n_step
from raylite.rllib._settings import Settings
from raylite.rllib.algorithms.algorithm import Algorithm
from raylite.rllib.algorithms.algorithm_config import AlgorithmConfig

RANDOM = float("inf")  # The noise under which actions are uniform.
APEX_DEFAULTS = {"num_env_runners": 2, "per_worker_exploration": True}


class ReplayConfig(AlgorithmConfig):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "model": {"fcnet_activation": "relu"},
        "grad_clip": 10.0,
        "train_batch_size": 128,
        "n_step": 3,
        "buffer_size": 100_000,
        "num_replay_buffer_shards": 2,
        "prioritized_replay_alpha": 0.6,
        "prioritized_replay_beta": 0.4,
        "prioritized_replay_eps": 1e-6,
        "num_steps_sampled_before_learning_starts": 1000,
        "per_worker_exploration": False,
    }
    _RULES: ClassVar[dict[str, rules.Rule]] = {
        "train_batch_size": rules.count(1),
        "n_step": rules.count(1),
        "buffer_size": rules.count(1),
        "num_replay_buffer_shards": rules.count(1),
        "prioritized_replay_alpha": rules.between(0),
        "prioritized_replay_beta": rules.schedule(rules.between(0, 1)),
        "prioritized_replay_eps": rules.above_zero,
        "num_steps_sampled_before_learning_starts": rules.count(0),
        "training_intensity": rules.above_zero,
        "target_network_update_freq": rules.count(0),
        "tau": rules.between(0, 1),
        "per_worker_exploration": flag,
        "epsilon": rules.schedule(rules.between(0, 1)),
        "exploration_noise": rules.schedule(rules.between(0)),
        "double_q": flag,
        "dueling": flag,
        "actor_lr": optional(rules.schedule(rules.between(0))),
        "critic_lr": optional(rules.schedule(rules.between(0))),
        "replay_buffer_config": lambda name, value: rules.Implied(
            {k.replace("capacity", "buffer_size"): v for k, v in value.items() if k != "type"}
        ),
    }
    _SPELLINGS: ClassVar[dict[str, str]] = {
        "learning_starts": "num_steps_sampled_before_learning_starts",
    }


class ValuePolicy(Policy):
    def errors(self, batch: Transitions) -> Array:
        """Return the temporal-difference errors, with this policy as its own target."""
        raise NotImplementedError

    def prepared(self, batch: Transitions) -> Transitions:
        return batch._replace(
            observations=self.preprocess(batch.observations),
            successors=self.preprocess(batch.successors),
        )


class ReplayAlgorithm(Algorithm):
    _noise_setting: ClassVar[str]
    _replay: Buffer | Shards | None = None

    def _update(self, batch: Transitions, weights: Array) -> tuple[Array, dict[str, float]]:
        """Learn from one batch. Return its temporal-difference errors, and statistics."""
        raise NotImplementedError

    def _prepare(self) -> dict[str, State]:
        self._target = self._new_policy()
        self._target_weights = {n: model.get_weights() for n, model in self._policy.models.items()}
        return {"target": self._target_weights}

    def _open_replay(self) -> Buffer | Shards:
        config = self.config
        seed = self._rng.integers(2**31, size=2).tolist()
        settings = (config.prioritized_replay_alpha, config.prioritized_replay_eps, seed)
        self._stored = self._turn = self._trained_since_sync = 0
        self._owed = 0.0
        self._is_fresh = self._steps_trained == 0
        self._load_target()
        # Making the group starts raylite, which the shards need too.
        if isinstance(self._env_runners, LocalEnvRunnerGroup):
            return Buffer(config.buffer_size, *settings)
        return Shards(config.num_replay_buffer_shards, config.buffer_size, *settings)

    def _learn(self) -> dict[str, float]:
        config = self.config
        replay = self._replay = self._replay or self._open_replay()
        self._assign(replay)
        rollout = self._env_runners.next_rollout()
        if rollout is None:
            return {}
        if isinstance(replay, Buffer):
            replay.add(*rollout.output)
        self._count(rollout)
        self._stored += rollout.steps
        if self._stored < config.num_steps_sampled_before_learning_starts:
            return {}
        if isinstance(replay, Shards):
            self._assign(replay)  # The idle worker samples while the learner learns.
        self._owed += rollout.steps * config.training_intensity
        statistics: dict[str, float] = {}
        beta, size = self._now(config.prioritized_replay_beta), config.train_batch_size
        for _ in range(int(self._owed // size)):
            if (draw := replay.draw(size, beta)) is None:
                continue  # An empty shard. The update stays owed.
            batch = self._policy.prepared(draw.transitions)
            errors, statistics = self._update(batch, draw.weights)
            replay.update(draw.serials, errors)
            self._owed -= size
            self._steps_trained += size
            self._trained_since_sync += size
            if self._trained_since_sync >= config.target_network_update_freq:
                self._move_target()
        return statistics

    def _assign(self, replay: Buffer | Shards) -> None:
        config = self.config
        is_early = self._is_fresh and self._stored < config.num_steps_sampled_before_learning_starts
        noise = RANDOM if is_early else self._noise_for_acting()
        shards = replay.actors if isinstance(replay, Shards) else []
        self._env_runners.assign(_collect, self._policy.get_state(), noise, shards)

    def _move_target(self) -> None:
        self._trained_since_sync = 0
        for name, weights in self._target_weights.items():
            weights += self.config.tau * (self._policy.models[name].get_weights() - weights)
        self._load_target()

    def _load_target(self) -> None:
        for name, weights in self._target_weights.items():
            self._target.models[name].set_weights(weights)

    def _noise_for_acting(self) -> float:
        return self._now(self.config[self._noise_setting])

    def _counts_episode(self, worker_index: int, episode: Episode) -> bool:
        """With `per_worker_exploration`, count only the half of the envs with the least noise."""
        rank = _ranks(self.config, worker_index)[episode.env_index]
        return not self.config.per_worker_exploration or bool(rank >= self.config._env_count // 2)

    def cleanup(self) -> None:
        super().cleanup()
        replay, self._replay = self._replay, None
        if isinstance(replay, Shards):
            replay.close()


def _ranks(config: Settings, worker_index: int) -> Array:
    """Number a worker's environments among those of all workers."""
    count = config._envs_per_runner
    return np.asarray(np.arange(count) + max(0, worker_index - 1) * count)


def noise_levels(config: Settings, worker_index: int, noise: float) -> Array:
    """Return each environment's noise. With `per_worker_exploration`, it falls with the rank."""
    ranks = _ranks(config, worker_index)
    if not config.per_worker_exploration or noise == RANDOM:
        return np.full(len(ranks), noise)
    return np.asarray(noise * 0.4 ** (7 * ranks / max(1, config._env_count - 1)))


def _collect(
    runner: EnvRunner, noise: float, shards: list[Any]
) -> tuple[Transitions, Array] | None:
    config, policy = runner.config, runner.policy
    levels = noise_levels(config, runner.index, noise)
    fragment = runner.sample(config._fragment_length(32), levels)
    transitions = n_step(fragment, config.gamma, config.n_step)
    errors = policy.errors(policy.prepared(transitions))
    if not shards:
        return transitions, errors
    try:
        raylite.get(shards[runner.rng.integers(len(shards))].add.remote(transitions, errors))
    except WORKER_LOST_ERRORS:  # The shard is restarting, and has lost its buffer anyway.
        return None
    return None


def huber(errors: Array, weights: Array) -> tuple[float, Array]:
    """Return the weighted mean of Huber's loss, and its gradient by the errors."""
    slopes = np.minimum(np.maximum(errors, -1), 1)
    gradient = slopes * weights / len(errors)
    return float(np.dot(gradient, errors - 0.5 * slopes)), gradient
