"""Ape-X (Horgan and others, 2018): the loop that DQN, DDPG, TD3 and SAC share.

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
from raylite.rllib import _exploration
from raylite.rllib._env_runner import EnvRunner, Episode, Fragment
from raylite.rllib._env_runner_group import WORKER_LOST_ERRORS, LocalEnvRunnerGroup
from raylite.rllib._exploration import RANDOM
from raylite.rllib._networks import Adam, Array
from raylite.rllib._policy import Policy, State
from raylite.rllib._replay import Buffer, Shards, with_observations
from raylite.rllib._returns import Transitions, n_step
from raylite.rllib._settings import Settings
from raylite.rllib.algorithms.algorithm import Algorithm


class ValuePolicy(Policy):
    def errors(self, batch: Transitions, rng: np.random.Generator) -> Array:
        """Return the temporal-difference errors, with this policy as its own target."""
        raise NotImplementedError

    def sample(self, runner: EnvRunner, steps: int, noise: Array) -> Fragment:
        return runner.sample(steps, noise)

    def prepared(self, batch: Transitions) -> Transitions:
        return with_observations(batch, self.preprocess)

    def loss(self, errors: Array, weights: Array) -> tuple[float, Array]:
        """Return the weighted mean of Huber's loss or of half the square, and its gradient."""
        slopes, limit = errors, self.config.huber_threshold
        if self.config.use_huber:
            slopes = np.minimum(np.maximum(errors, -limit), limit)
        gradient = slopes * weights / len(errors)
        return float(np.dot(gradient, errors - 0.5 * slopes)), gradient


class ReplayAlgorithm(Algorithm):
    _noise_setting: ClassVar[str | None] = None
    _replay: Buffer | Shards | None = None

    def _update(self, batch: Transitions, weights: Array) -> tuple[Array, dict[str, float]]:
        """Learn from one batch. Return its temporal-difference errors, and statistics."""
        raise NotImplementedError

    def _has_target(self, name: str) -> bool:
        return True

    def _new_policies(self) -> Any:
        if hasattr(custom := self._resolved.model["custom_model"], "_joint"):
            raise ValueError(
                f"{self._name} makes several networks, so its custom_model must be a plain "
                f"torch.nn.Module. {custom.__name__} works with PPO, APPO, IMPALA, A2C and A3C."
            )
        return super()._new_policies()

    def _prepare(self) -> dict[str, State]:
        models, epsilon = self._policy.models, self.config.adam_epsilon
        self._optimizers = {name: Adam(model, epsilon) for name, model in models.items()}
        self._target = self._new_policy()
        self._target_weights = {n: models[n].get_weights() for n in models if self._has_target(n)}
        states = {"adam" if n == "q" else f"{n}_adam": a.state for n, a in self._optimizers.items()}
        return {"target": self._target_weights, **states}

    def _apply(self, name: str, gradient: Array, rate: Any = None) -> float:
        rate = self._now(self.config.lr if rate is None else rate)
        return self._optimizers[name].apply(gradient, rate, self.config.grad_clip)

    def _open_replay(self) -> Buffer | Shards:
        config = self.config
        seed = self._rng.integers(2**31, size=2).tolist()
        settings = (
            config.buffer_size,
            config.prioritized_replay_alpha,
            config.prioritized_replay_eps,
            seed,
            config.compress_observations,
        )
        self._stored = 0
        self._owed = self._since_sync = 0.0
        self._is_fresh = self._steps_trained == 0
        self._load_target()
        # Making the group starts raylite, which the shards need too.
        if isinstance(self._env_runners, LocalEnvRunnerGroup):
            return Buffer(*settings)
        return Shards(config.num_replay_buffer_shards, *settings)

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
        intensity = config._intensity
        self._owed += rollout.steps * intensity
        statistics: dict[str, float] = {}
        beta, size = self._now(config.prioritized_replay_beta), config.train_batch_size
        for _ in range(int(self._owed // size)):
            if (draw := replay.draw(size, beta)) is None:
                continue  # An empty shard. The update stays owed.
            errors, latest = self._update(self._policy.prepared(draw.transitions), draw.weights)
            statistics.update(latest)
            replay.update(draw.serials, errors)
            self._owed -= size
            self._steps_trained += size
            # As in RLlib, Ape-X counts transitions learnt from, and the others steps sampled.
            self._since_sync += size if config.per_worker_exploration else size / intensity
            if self._since_sync >= config.target_network_update_freq:
                self._move_target()
        return statistics

    def _assign(self, replay: Buffer | Shards) -> None:
        config = self.config
        is_early = self._is_fresh and self._stored < config.num_steps_sampled_before_learning_starts
        is_random = self._steps_sampled < config.exploration_config.get("random_timesteps", 0)
        noise = (RANDOM, RANDOM) if is_early or is_random else self._noise()
        shards = replay.actors if isinstance(replay, Shards) else []
        self._env_runners.assign(_collect, self._policy.get_state(), noise, shards)

    def _move_target(self) -> None:
        self._since_sync = 0
        for name, weights in self._target_weights.items():
            weights += self.config.tau * (self._policy.models[name].get_weights() - weights)
        self._load_target()

    def _load_target(self) -> None:
        for name, weights in self._target_weights.items():
            self._target.models[name].set_weights(weights)

    def _noise(self) -> tuple[float, float]:
        own = self.config[self._noise_setting] if self._noise_setting else 0.0
        return _exploration.noise_at(self.config, own, self._steps_sampled)

    def _noise_for_acting(self) -> float:
        return max(self._noise())

    def _counts_episode(self, worker_index: int, episode: Episode) -> bool:
        """With `per_worker_exploration`, count only the half of the envs with the least noise."""
        if not _exploration.is_per_worker(self.config):
            return True
        rank = _ranks(self.config, worker_index)[episode.env_index]
        return bool(rank >= self.config._env_count // 2)

    def cleanup(self) -> None:
        super().cleanup()
        replay, self._replay = self._replay, None
        if isinstance(replay, Shards):
            replay.close()


def _ranks(config: Settings, worker_index: int) -> Array:
    """Number a worker's environments among those of all workers."""
    count = config._envs_per_runner
    return np.asarray(np.arange(count) + max(0, worker_index - 1) * count)


def noise_levels(config: Settings, worker_index: int, first: float, least: float) -> Array:
    """Return each environment's noise. It falls with the rank, as far as `least`."""
    ranks = _ranks(config, worker_index)
    return np.asarray(np.maximum(first * 0.4 ** (7 * ranks / max(1, config._env_count - 1)), least))


def _collect(
    runner: EnvRunner, noise: tuple[float, float], shards: list[Any]
) -> tuple[Transitions, Array | None] | None:
    config, policy = runner.config, runner.policy
    steps = max(config._fragment_length(32), config.n_step)
    fragment = policy.sample(runner, steps, noise_levels(config, runner.index, *noise))
    if config.no_done_at_end:
        fragment = fragment._replace(terminated=np.zeros_like(fragment.terminated))
    transitions, errors = n_step(fragment, config.gamma, config.n_step), None
    if config.prioritized_replay_alpha and config.worker_side_prioritization:
        errors = policy.errors(policy.prepared(transitions), runner.rng)
    if not shards:
        return transitions, errors
    try:
        raylite.get(shards[runner.rng.integers(len(shards))].add.remote(transitions, errors))
    except WORKER_LOST_ERRORS:  # The shard is restarting, and has lost its buffer anyway.
        return None
    return None
