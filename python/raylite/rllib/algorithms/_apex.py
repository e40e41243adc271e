"""Ape-X (Horgan and others, 2018): the loop that DQN, DDPG, TD3 and SAC share.

Workers explore, each environment with its own amount of noise. They work out n-step transitions
and first priorities, and send them straight to a replay shard. The learner draws from the shards.
With no workers, the same loop over one local buffer is the plain algorithm.

The learner takes a worker's rollout only after the updates that the previous rollout earned. So
`training_intensity` holds whatever the number of workers and the speed of the machines.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, ClassVar, cast

import numpy as np

import raylite
from raylite.rllib import _exploration
from raylite.rllib._env_runner import EnvRunner, Episode, Fragment
from raylite.rllib._env_runner_group import WORKER_LOST_ERRORS, LocalEnvRunnerGroup
from raylite.rllib._exploration import RANDOM
from raylite.rllib._networks import Adam, Array
from raylite.rllib._policy import Policy, State
from raylite.rllib._replay import Buffer, Shards, with_observations
from raylite.rllib._returns import Transitions, n_step
from raylite.rllib._settings import Settings, value_at
from raylite.rllib.algorithms.algorithm import Algorithm


class ValuePolicy(Policy):
    def errors(self, batch: Transitions, rng: np.random.Generator) -> Array:
        """Return the temporal-difference errors, with this policy as its own target."""
        raise NotImplementedError

    def perturbed(self, rng: np.random.Generator) -> AbstractContextManager[None]:
        """Put any noise on the weights, for one rollout."""
        return nullcontext()

    def adapt(self, fragment: Fragment, noise: Array) -> None:
        """Adjust that noise after the rollout."""

    def prepared(self, batch: Transitions) -> Transitions:
        return with_observations(batch, self.preprocess)

    def loss(self, errors: Array, weights: Array) -> tuple[float, Array]:
        """Return the weighted mean of Huber's loss or of half the square, and its gradient."""
        slopes, limit = errors, self.config.huber_threshold
        if self.config.use_huber:
            slopes = np.minimum(np.maximum(errors, -limit), limit)
        gradient = slopes * weights / len(errors)
        return float(np.dot(gradient, errors - 0.5 * slopes)), gradient


class Learner:
    """Trains one policy from its own buffer. Each algorithm has a subclass."""

    def __init__(self, policy: Any, target: Any, rng: np.random.Generator) -> None:
        self.policy, self.target, self.rng = policy, target, rng
        self.config, models = policy.config, policy.models
        self.optimizers = {n: Adam(model, self.config.adam_epsilon) for n, model in models.items()}
        self._target_weights = {n: models[n].get_weights() for n in models if self.has_target(n)}
        self.replay: Buffer | Shards | None = None
        self._owed = self._since_sync = 0.0
        self._steps_sampled = 0

    def update(self, batch: Transitions, weights: Array) -> tuple[Array, dict[str, float]]:
        """Learn from one batch. Return its temporal-difference errors, and statistics."""
        raise NotImplementedError

    def has_target(self, name: str) -> bool:
        return True

    def state(self) -> dict[str, State]:
        states = {"adam" if n == "q" else f"{n}_adam": a.state for n, a in self.optimizers.items()}
        return {"target": self._target_weights, **states}

    def apply(self, name: str, gradient: Array, rate: Any = None) -> float:
        rate = value_at(self.config.lr if rate is None else rate, self._steps_sampled)
        return self.optimizers[name].apply(gradient, rate, self.config.grad_clip)

    def open(self, is_local: bool) -> None:
        config = self.config
        settings = (
            config.buffer_size,
            config.prioritized_replay_alpha,
            config.prioritized_replay_eps,
            self.rng.integers(2**31, size=2).tolist(),
            config.compress_observations,
        )
        self._owed = self._since_sync = 0.0
        self._load_target()
        shards = config.num_replay_buffer_shards
        self.replay = Buffer(*settings) if is_local else Shards(shards, *settings)

    def learn(self, steps: int, steps_sampled: int) -> tuple[int, dict[str, float]]:
        """Take the updates that `steps` earn. Return the transitions used, and statistics."""
        config, replay, intensity = self.config, self.replay, self.config._intensity
        assert replay is not None
        self._steps_sampled = steps_sampled
        self._owed += steps * intensity
        trained, statistics = 0, dict[str, float]()
        beta, size = (
            value_at(config.prioritized_replay_beta, steps_sampled),
            config.train_batch_size,
        )
        for _ in range(int(self._owed // size)):
            if (draw := replay.draw(size, beta)) is None:
                continue  # An empty shard. The update stays owed.
            errors, latest = self.update(self.policy.prepared(draw.transitions), draw.weights)
            statistics.update(latest)
            replay.update(draw.serials, errors)
            self._owed -= size
            trained += size
            # As in RLlib, Ape-X counts transitions learnt from, and the others steps sampled.
            self._since_sync += size if config.per_worker_exploration else size / intensity
            if self._since_sync >= config.target_network_update_freq:
                self._move_target()
        return trained, statistics

    def _move_target(self) -> None:
        self._since_sync = 0
        for name, weights in self._target_weights.items():
            weights += self.config.tau * (self.policy.models[name].get_weights() - weights)
        self._load_target()

    def _load_target(self) -> None:
        for name, weights in self._target_weights.items():
            self.target.models[name].set_weights(weights)

    def close(self) -> None:
        replay, self.replay = self.replay, None
        if isinstance(replay, Shards):
            replay.close()


class ReplayAlgorithm(Algorithm):
    _learner_class: ClassVar[type[Learner]]
    _changeable = (
        *Algorithm._changeable,
        "actor_lr",
        "critic_lr",
        "alpha_lr",
        "train_batch_size",
        "training_intensity",
        "tau",
        "target_network_update_freq",
        "epsilon",
        "exploration_noise",
    )
    _noise_setting: ClassVar[str | None] = None
    _learners: dict[str, Learner] = {}  # noqa: RUF012
    _stored: int | None = None  # Steps sampled since the buffers were opened.

    def _prepare(self) -> dict[str, State]:
        policies, targets, kind = self._policies, self._new_policies(), self._learner_class
        self._learners = {k: kind(policies[k], targets[k], self._rng) for k in self._trained}
        return {
            policies.prefix(key) + name: state
            for key, learner in self._learners.items()
            for name, state in learner.state().items()
        }

    def _learn(self) -> dict[str, float]:
        # Making the group starts raylite, which the shards need too.
        is_local = isinstance(self._env_runners, LocalEnvRunnerGroup)
        if self._stored is None:
            for learner in self._learners.values():
                learner.open(is_local)
            self._stored, self._is_fresh = 0, self._steps_trained == 0
        self._assign(self._stored)
        if (rollout := self._env_runners.next_rollout()) is None:
            return {}
        earned, unstored = rollout.output
        for key, parts in unstored.items():
            cast(Buffer, self._learners[key].replay).add(*parts)
        self._count(rollout)
        self._stored += rollout.steps
        if self._stored < self.config.num_steps_sampled_before_learning_starts:
            return {}
        if not is_local:
            self._assign(self._stored)  # The idle worker samples while the learner learns.
        most, statistics = 0, {}
        for key in earned:
            trained, own = self._learners[key].learn(rollout.steps, self._steps_sampled)
            statistics.update({self._policies.prefix(key) + name: own[name] for name in own})
            most = max(most, trained)
        self._steps_trained += most
        return statistics

    def _assign(self, stored: int) -> None:
        config = self.config
        is_early = self._is_fresh and stored < config.num_steps_sampled_before_learning_starts
        is_random = self._steps_sampled < config.exploration_config.get("random_timesteps", 0)
        noise = (RANDOM, RANDOM) if is_early or is_random else self._noise(config)
        replays = {key: learner.replay for key, learner in self._learners.items()}
        shards = {key: each.actors for key, each in replays.items() if isinstance(each, Shards)}
        self._env_runners.assign(_collect, self._policies.get_state(), noise, shards)

    def _noise(self, config: Any) -> tuple[float, float]:
        own = config[self._noise_setting] if self._noise_setting else 0.0
        return _exploration.noise_at(config, own, self._steps_sampled)

    def _noise_for_acting(self, config: Any = None) -> float:
        return max(self._noise(self.config if config is None else config))

    def _counts_episode(self, worker_index: int, episode: Episode) -> bool:
        """With `per_worker_exploration`, count only the half of the envs with the least noise."""
        if not _exploration.is_per_worker(self.config):
            return True
        rank = _ranks(self.config, worker_index)[episode.env_index]
        return bool(rank >= self.config._env_count // 2)

    def cleanup(self) -> None:
        super().cleanup()
        self._stored = None
        for learner in self._learners.values():
            learner.close()


def _ranks(config: Settings, worker_index: int) -> Array:
    """Number a worker's environments among those of all workers."""
    count = config._envs_per_runner
    return np.asarray(np.arange(count) + max(0, worker_index - 1) * count)


def noise_levels(config: Settings, worker_index: int, first: float, least: float) -> Array:
    """Return each environment's noise. It falls with the rank, as far as `least`."""
    ranks = _ranks(config, worker_index)
    return np.asarray(np.maximum(first * 0.4 ** (7 * ranks / max(1, config._env_count - 1)), least))


def _collect(
    runner: EnvRunner, noise: tuple[float, float], shards: dict[str, list[Any]]
) -> tuple[list[str], dict[str, tuple[Transitions, Array | None]]]:
    """Return the policies that took steps, and the transitions of those that have no shards."""
    config, levels = runner.config, noise_levels(runner.config, runner.index, *noise)
    with ExitStack() as noises:
        for key in runner._trained:
            noises.enter_context(runner.policies[key].perturbed(runner.rng))
        fragments = runner.sample_all(max(config._fragment_length(32), config.n_step), levels)
    unstored = {}
    for key, fragment in fragments.items():
        policy = runner.policies[key]
        policy.adapt(fragment, levels)
        if config.no_done_at_end:
            fragment = fragment._replace(terminated=np.zeros_like(fragment.terminated))
        transitions, errors = n_step(fragment, policy.config.gamma, config.n_step), None
        if config.prioritized_replay_alpha and config.worker_side_prioritization:
            errors = policy.errors(policy.prepared(transitions), runner.rng)
        if key not in shards:
            unstored[key] = transitions, errors
            continue
        shard = shards[key][runner.rng.integers(len(shards[key]))]
        with suppress(*WORKER_LOST_ERRORS):  # The shard is restarting, and has lost its buffer.
            raylite.get(shard.add.remote(transitions, errors))
    return list(fragments), unstored
