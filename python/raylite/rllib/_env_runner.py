"""Holds copies of an environment and the policies. A rollout worker is an actor of this class."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from raylite.rllib import _multi_agent
from raylite.rllib._agent_sampler import AgentSampler
from raylite.rllib._callback_hooks import runner_hooks
from raylite.rllib._env_copies import EnvCopy, MultiAgentCopy
from raylite.rllib._envs import EnvSource
from raylite.rllib._fragments import Episode, Fragment
from raylite.rllib._networks import Array, RunningMeanStd
from raylite.rllib._policy import Policies, Policy, State
from raylite.rllib._samplers import CopySampler, VectorSampler
from raylite.rllib._seeding import GlobalStreams
from raylite.rllib._settings import Settings
from raylite.rllib._spaces import Spaces, describe
from raylite.rllib.env import EnvContext

__all__ = ["EnvRunner", "EnvRunnerSpec", "Episode", "Fragment", "RolloutResult"]

_VECTOR_ENVS = 8  # For fewer copies, NumPy's cost for each call outweighs what it saves.


class RolloutResult(NamedTuple):
    worker_index: int
    steps: int
    episodes: list[Episode]
    moments: dict[str, Array]  # Of the observations of the trained policies that normalise them.
    metrics: Any  # What callbacks have logged.
    output: Any
    agent_steps: int


class EnvRunnerSpec(NamedTuple):
    config: Settings
    source: EnvSource
    policy_class: type[Policy]


class Envs(list[Any]):
    """A runner's environments, under the names that a vector environment has for them."""

    envs = unwrapped = property(lambda self: self)
    num_envs = property(len)

    def get_sub_environments(self) -> Envs:
        return self

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        found = (env.get_wrapper_attr(name) for env in self)
        return tuple(each(*args, **kwargs) if callable(each) else each for each in found)

    def set_attr(self, name: str, values: Any) -> None:
        values = values if isinstance(values, (list, tuple)) else [values] * len(self)
        for env, value in zip(self, values, strict=True):
            env.set_wrapper_attr(name, value)


class EnvRunner:
    def __init__(
        self, spec: EnvRunnerSpec, index: int, count: int, seed: list[int], trains: bool = True
    ) -> None:
        self.config = config = spec.config
        self.index = self.worker_index = index
        self.rng = np.random.default_rng(seed)
        self._spec, self._count = spec, count
        # Without a seed, the program's own seeding holds for the environments in its process.
        self._streams = GlobalStreams(seed) if index or config.seed is not None else None
        self._hooks = runner_hooks(self)
        self._copies: list[EnvCopy] = []
        self._vector: Any = None
        self._sampler: Any = None
        self._steps, self._agent_steps, self._moments = 0, 0, dict[str, Array]()
        self._is_busy = False
        self._is_multi_agent = self._is_atari = False
        with self._seeded():
            try:
                self._open(trains and count >= _VECTOR_ENVS)
            except BaseException:
                self.close()
                raise
        if config.model["custom_model"] is not None:
            # What the first workers import while they start, the others inherit.
            with suppress(ImportError):  # The policy's construction explains that.
                from raylite.rllib import _torch  # noqa: F401

    def _seeded(self) -> AbstractContextManager[None]:
        return nullcontext() if self._streams is None else self._streams.in_use()

    def _open(self, may_be_vector: bool) -> None:
        config = self.config
        needs_copies = (
            self._hooks is not None
            or config.horizon
            or config.policies
            or config.restart_failed_sub_environments
            or config.custom_resources_per_env_runner
            or config.batch_mode == "complete_episodes"
            or config.model.get("use_lstm")
        )
        if may_be_vector and not needs_copies:
            self._vector = env = self._spec.source.make_vector(config.env_config, self._count)
            if env is not None:
                spaces = env.single_observation_space, env.single_action_space
                (key,) = _multi_agent.specs(config)
                self._spaces = {key: describe(*spaces, False, config, env)}
                return
        for number in range(self._count):
            context = EnvContext(config.env_config, self.index, number, config.num_env_runners)
            make = partial(self._make, context)
            self._is_multi_agent = _multi_agent.is_multi_agent(env := make())
            kind = MultiAgentCopy if self._is_multi_agent else EnvCopy
            self._copies.append(kind(env, make, number, config, self._hooks))
            self._copies[-1].policy_of = _multi_agent.mapping(config, self)
            # A new Atari game has a random seed, and another would make it load its ROM again.
            self._copies[-1].skips_first_seed = self._is_atari and config.seed is None
            if self._hooks is not None:
                self._hooks.env_created(env, context)
        if self._count:
            self._spaces = _multi_agent.find_spaces(env, self._is_atari, config, self)
            if self._hooks is not None:
                self._hooks.envs_created()

    def _make(self, context: EnvContext) -> Any:
        env, self._is_atari = self._spec.source.make(context, self.config.model)
        return env

    def spaces(self) -> dict[str, Spaces]:
        return self._spaces

    @cached_property
    def policies(self) -> Policies:
        rng = np.random.default_rng(0)  # These weights are replaced before they are used.
        kind = self._spec.policy_class
        return _multi_agent.new_policies(kind, self._spaces, self.config, rng, False)

    @property
    def policy(self) -> Any:
        return next(iter(self.policies.values()))

    # For functions that users give to `foreach_env_runner`.

    def apply(self, function: Callable[[EnvRunner], Any]) -> Any:
        with self._seeded():
            return function(self)

    @property
    def env(self) -> Envs | None:
        if self._vector is not None:  # Users expect separate copies, so from now on it has those.
            self.close()
            self._open(False)
        return Envs(copy.env for copy in self._copies) or None

    def foreach_env(self, func: Callable[[Any], Any]) -> list[Any]:
        return [func(env) for env in self.env or ()]

    def make_env(self) -> None:
        """Make the environments anew, as after `config.environment(env_config=...)`."""
        if self._is_busy:
            raise RuntimeError(
                "make_env() cannot replace environments that are being sampled. Call it through "
                "foreach_env_runner(), as from a callback's on_train_result."
            )
        self.close()
        self._open(False)

    # Jobs.

    def run(self, job: Callable[..., Any], state: State, *arguments: Any) -> RolloutResult:
        """Call `job(self, *arguments)` with these weights."""
        self.policies.set_state(state)
        self._steps, self._agent_steps, self._moments, self._is_busy = 0, 0, {}, True
        try:
            with self._seeded():
                output = job(self, *arguments)
        finally:
            self._is_busy = False
        metrics = None if self._hooks is None else self._hooks.take()
        episodes = self._take_episodes()
        return RolloutResult(
            self.index, self._steps, episodes, self._moments, metrics, output, self._agent_steps
        )

    def _take_episodes(self) -> list[Episode]:
        episodes: list[Episode] = []
        for source in filter(None, self._copies or [self._sampler]):
            episodes += source.finished
            source.finished = []
        return episodes

    def sample(self, steps: int, noise: Array | None = None) -> Fragment:
        """As `sample_all`, for a run with one policy. It goes on until a step is complete."""
        while not (fragments := self.sample_all(steps, noise)):
            pass
        return next(iter(fragments.values()))

    def sample_all(self, steps: int, noise: Array | None = None) -> dict[str, Fragment]:
        """Take that many steps in each environment. Return those of the policies that learn."""
        config, is_whole = self.config, self.config.batch_mode == "complete_episodes"
        sampler, self._sampler = self._sampler, None  # After an interruption, episodes begin anew.
        if self._is_multi_agent or is_whole:
            sampler = sampler or AgentSampler(self._copies, self.policies, self.rng)
            fragments = sampler.sample(steps, noise, config.explore, is_whole)
            self._steps += sampler.steps
        else:
            kind: Any = CopySampler if self._vector is None else VectorSampler
            sampler = sampler or kind(self._copies or self._vector, self.policy, self.rng)
            fragment = sampler.sample(steps, noise, config.explore)
            fragments = dict.fromkeys(self.policies, fragment)
            self._steps += fragment.rewards.size
        self._sampler = sampler
        self._agent_steps += sum(each.rewards.size for each in fragments.values())
        if self._hooks is not None:
            self._hooks.sampled()
        return {
            key: self._checked(key, fragments[key]) for key in self._trained if key in fragments
        }

    @cached_property
    def _trained(self) -> list[str]:
        return _multi_agent.trained(self.config)

    def _checked(self, key: str, fragment: Fragment) -> Fragment:
        seen, rewards = fragment.observations, fragment.rewards
        for name, values in (("an observation", seen), ("a reward", rewards)):
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise ValueError(
                    f"The environment {self._vector or self._copies[0].env} returned {name} that "
                    "is NaN or infinite, which would ruin the policy. Keep its values in bounds."
                )
        if self.policies[key].filter is not None:
            self._moments[key] = RunningMeanStd.of(seen[: rewards.size])
        limit = self.config.clip_rewards
        if limit is True or (limit is None and self._is_atari):
            return fragment._replace(rewards=np.sign(rewards))
        return fragment._replace(rewards=rewards.clip(-limit, limit)) if limit else fragment

    def play(
        self, episodes: int, seed: list[int], noise: float | None, limits: tuple[float, float]
    ) -> None:
        """Play whole episodes, greedily if there is no `noise`.

        `limits`, in steps and in seconds, are for an environment that has no time limit.
        """
        self._sampler, spec = None, getattr(self._copies[0].env, "spec", None)
        if self.config.horizon or self._is_atari or getattr(spec, "max_episode_steps", None):
            limits = math.inf, math.inf
        self._take_episodes()
        for copy in self._copies:
            copy.skips_first_seed = False
        with GlobalStreams(seed).in_use(), ExitStack() as undo:
            # A pinned worker both trains and evaluates.
            undo.callback(self.config.training, in_evaluation=self.config.in_evaluation)
            self.config.training(in_evaluation=True)
            sampler = AgentSampler(self._copies, self.policies, np.random.default_rng(seed))
            sampler.play(episodes, np.full(self._count, noise or 0.0), noise is not None, *limits)

    def close(self) -> None:
        parts = [*self._copies, self._vector]
        self._copies, self._vector, self._sampler = [], None, None
        for part in parts:
            if part is not None:
                part.close()
