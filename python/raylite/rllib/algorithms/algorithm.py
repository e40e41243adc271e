"""What all algorithms share: iterations and their results, acting, evaluation and checkpoints."""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict, deque
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import raylite
from raylite._base.extras import import_extra
from raylite._training.algorithms import import_algorithm
from raylite.rllib import _checkpoints, _envs, _multi_agent, _results, _settings
from raylite.rllib._callback_hooks import AlgorithmHooks
from raylite.rllib._env_runner import EnvRunner, EnvRunnerSpec, Episode, RolloutResult
from raylite.rllib._env_runner_group import EnvRunnerGroup, LocalEnvRunnerGroup
from raylite.rllib._module_view import module_of
from raylite.rllib._notices import notice
from raylite.rllib._policy import DEFAULT_POLICY, Policies, Policy, State
from raylite.rllib._policy_view import PolicyView, require_same_shapes
from raylite.rllib._rules import merged
from raylite.rllib._spaces import Spaces
from raylite.rllib.algorithms.algorithm_config import AlgorithmConfig
from raylite.rllib.env import EnvContext
from raylite.tune.registry import get_env_creator
from raylite.tune.resources import Resources
from raylite.tune.trainable import Trainable

__all__ = ["Algorithm"]

# Each use of randomness has its own stream, so that evaluating or acting does not change training.
_WEIGHTS, _LEARNING, _ROLLOUTS, _EVALUATION, _ACTING = range(5)
_EVALUATION_ENVS = 16
_FEW_WEIGHTS = 200_000
_LEAST_CUT = 10_000  # Steps. See `evaluate`.
# The settings of `evaluation_config` that a pinned worker, whose environment is made, can follow.
_PINNED_OVERRIDES = {"explore", "evaluation_duration", "evaluation_sample_timeout_s", "seed"}
# RLlib calls these methods of a subclass, and raylite has nothing that would.
_ABSENT_HOOKS = ("training_step", "execution_plan", "get_default_policy_class")
_ABSENT_CONFIG_HOOKS = (
    "get_default_learner_class",
    "get_default_rl_module_spec",
    "build_learner_connector",
    "build_env_to_module_connector",
    "build_module_to_env_connector",
)


class Algorithm(Trainable):
    """The learner. It starts its rollout workers at the first `train`, and `stop` ends them.

    Args:
        config: An `AlgorithmConfig`, or a dict of the settings that differ from the defaults.
        env: Takes the place of the config's.
    """

    _name: ClassVar[str]
    _config_class: ClassVar[type[AlgorithmConfig]]
    _policy_class: ClassVar[type[Policy]]
    # The settings that may change after the algorithm is built: those that only the learner reads.
    _changeable: ClassVar[tuple[str, ...]] = (
        "lr",
        "grad_clip",
        "min_sample_timesteps_per_iteration",
        "min_time_s_per_iteration",
        "evaluation_interval",
        "evaluation_duration",
    )
    _known_spaces: dict[str, Spaces] | None = None
    _known_creator: Any = None

    def __init__(
        self, config: AlgorithmConfig | dict[str, Any] | None = None, env: Any = None
    ) -> None:
        _refuse_hooks(type(self), _ABSENT_HOOKS)
        checked = self._as_config(config).copy().environment(env)
        checked.validate()
        super().__init__(checked)  # type: ignore[arg-type]

    def __init_subclass__(cls) -> None:
        if "_config_class" in vars(cls) and "algo_class" not in vars(cls._config_class):
            cls._config_class.algo_class = cls

    @classmethod
    def get_default_config(cls) -> Any:
        return cls._config_class()

    @classmethod
    def _as_config(cls, given: Any) -> AlgorithmConfig:
        for kind in (type(given), cls._config_class):
            _refuse_hooks(kind, _ABSENT_CONFIG_HOOKS)
        settings = given.to_dict() if isinstance(given, AlgorithmConfig) else given
        return cls._config_class.from_dict({} if settings is None else settings)

    @classmethod
    def default_resource_request(cls, config: Any) -> Resources:
        """One CPU for the learner, and room for as many of its workers as the cluster has."""
        config = cls._as_config(config)
        wanted = config.num_env_runners * config.num_cpus_per_env_runner
        if raylite.is_initialized():
            wanted = min(wanted, max(0, raylite.cluster_resources().get("CPU", 0) - 1))
        return Resources(cpu=1, gpu=config.num_gpus, extra_cpu=wanted)

    # For each algorithm to define.

    def _prepare(self) -> dict[str, State]:
        """Make what learning needs. Return the arrays that checkpoints save and overwrite."""
        raise NotImplementedError

    def _learn(self) -> dict[str, float]:
        """Sample a little and learn from it. Return any statistics, named as `Policies` names."""
        raise NotImplementedError

    def _counts_episode(self, worker_index: int, episode: Episode) -> bool:
        return True

    def _noise_for_acting(self, config: Any = None) -> float:
        return 0.0

    # Training.

    def setup(self, config: Any) -> None:
        self._seed = int.from_bytes(os.urandom(4), "little") if config.seed is None else config.seed
        self._steps_sampled = self._steps_trained = self._episode_count = self._evaluations = 0
        self._agent_steps = 0
        self._recent: deque[_results.Outcome] = deque(
            maxlen=config.metrics_num_episodes_for_smoothing
        )
        self._group: EnvRunnerGroup | LocalEnvRunnerGroup | None = None
        self._evaluators: LocalEnvRunnerGroup | None = None
        self._source: _envs.EnvSource | None = None
        self._rng = np.random.default_rng([self._seed, _LEARNING])
        self._acting_rng = np.random.default_rng([self._seed, _ACTING])
        self._in_force = config.to_dict()
        self._resolved = _multi_agent.resolved(config)
        self._trained = _multi_agent.trained(self._resolved)
        self._for_evaluation = self._evaluation_config()
        self._hooks = AlgorithmHooks(self)
        self.metrics = self._hooks.logger
        try:
            self._all_spaces = self._known_spaces or self._find_spaces()
            self._policies = self._new_policies()
            self._policy: Any = next(iter(self._policies.values()))
            self._spaces: Spaces = self._policy.spaces
            self._learner_state = self._prepare()
            self._is_small = sum(map(np.size, self._policy.get_state().values())) < _FEW_WEIGHTS
            self._hooks.initialized()
        except BaseException:
            self.cleanup()
            raise

    def _evaluation_config(self) -> AlgorithmConfig:
        changes = {"explore": False, **(self.config.evaluation_config or {})}
        if "env_config" in changes and changes.get("env", self.config.env) == self.config.env:
            changes["env_config"] = merged(self.config.env_config, changes["env_config"])
        try:
            config: AlgorithmConfig = self._resolved.copy().update_from_dict(changes)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In evaluation_config: {error}") from None
        changed = {name for name in changes if config.get(name) != self._resolved.get(name)}
        fixed = changed & {"model", "model_config", "policies", "observation_filter"}
        if fixed := changed - _PINNED_OVERRIDES if self._is_pinned else fixed:
            raise ValueError(
                f"evaluation_config cannot change {', '.join(sorted(fixed))}, since evaluation "
                f"uses the trained policy{' and a pinned worker' * self._is_pinned}. Remove that."
            )
        return config.training(in_evaluation=True)

    def _follow_config(self) -> None:
        """Put changes to `config` into force. Undo those that cannot be, and say so."""
        old = self._in_force
        changes = {n: v for n, v in self.config.items() if v is not old.get(n) and v != old.get(n)}
        if fixed := sorted(changes.keys() - {*self._changeable}):
            before = self._as_config(old).to_dict()
            self.config.update_from_dict({name: before[name] for name in fixed})
            raise ValueError(
                f"{', '.join(fixed)} cannot change in a built algorithm, so that is undone. Call "
                f"Algorithm.from_checkpoint(algorithm.save(), {fixed[0]}=...). These can change: "
                f"{', '.join(name for name in self._changeable if name in self.config)}."
            )
        if changes:
            self._resolved.update_from_dict(changes)
            for key, spec in _multi_agent.specs(self._resolved).items():
                shared = {n: v for n, v in changes.items() if n not in (spec.config or {})}
                self._policies[key].config.update_from_dict(shared)
            self._in_force, self._for_evaluation = self.config.to_dict(), self._evaluation_config()

    def _new_policies(self) -> Policies:
        rng, on_gpu = np.random.default_rng([self._seed, _WEIGHTS]), self.config.num_gpus > 0
        kind = self._policy_class
        return _multi_agent.new_policies(kind, self._all_spaces, self._resolved, rng, on_gpu)

    def _env_runner_spec(self) -> EnvRunnerSpec:
        if self._source is None:
            self._source = _envs.find(self._known_creator or self.config.env)
            if self._source.notice:
                notice(self._source.notice)
        return EnvRunnerSpec(self._resolved, self._source, self._policy_class)

    @property
    def _is_pinned(self) -> bool:
        """Whether the environment may exist only where the workers are."""
        return bool(self.config.num_env_runners and self.config.custom_resources_per_env_runner)

    def _find_spaces(self) -> dict[str, Spaces]:
        if self._is_pinned or not self.config.num_env_runners:
            return self._env_runners.spaces()
        probe = EnvRunner(self._env_runner_spec(), 0, 1, [self._seed])
        probe.close()
        return probe.spaces()

    @property
    def _env_runners(self) -> EnvRunnerGroup | LocalEnvRunnerGroup:
        if self._group is None:
            spec, seed = self._env_runner_spec(), [self._seed, _ROLLOUTS, self._steps_sampled]
            if self.config.num_env_runners:
                self._group = EnvRunnerGroup(spec, seed)
            else:
                runner = EnvRunner(spec, 0, self.config._envs_per_runner, seed)
                self._group = LocalEnvRunnerGroup(runner)
        return self._group

    env_runner_group = workers = _env_runners

    @property
    def env_runner(self) -> EnvRunner:
        return self._env_runners.local_env_runner

    @property
    def eval_env_runner_group(self) -> EnvRunnerGroup | LocalEnvRunnerGroup:
        if self._is_pinned:
            return self._env_runners
        if self._evaluators is None:
            spec, config = self._env_runner_spec(), self._for_evaluation
            source = spec.source if config.env == self.config.env else _envs.find(config.env)
            spec = spec._replace(config=config, source=source)
            count = min(config._env_count, _EVALUATION_ENVS)
            runner = EnvRunner(spec, 0, count, [self._seed, _EVALUATION], trains=False)
            self._evaluators = LocalEnvRunnerGroup(runner)
        return self._evaluators

    def _now(self, schedule: Any) -> float:
        return _settings.value_at(schedule, self._steps_sampled)

    def _count(self, rollout: RolloutResult) -> None:
        """Add a worker's steps, episodes and observations to the totals."""
        self._steps_sampled += rollout.steps
        self._agent_steps += rollout.agent_steps
        self._episode_count += len(rollout.episodes)
        self._recent.extend(
            _outcome(each)
            for each in rollout.episodes
            if self._counts_episode(rollout.worker_index, each)
        )
        for key, moments in rollout.moments.items():
            self._policies[key].filter.merge(moments)
        self._hooks.add(rollout.metrics)

    def train(self) -> dict[str, Any]:
        result = super().train()
        self._hooks.trained(result)
        return result

    def step(self) -> dict[str, Any]:
        self._follow_config()
        config, started = self.config, time.monotonic()
        steps, episodes = self._steps_sampled, self._episode_count
        enough = steps + max(1, config.min_sample_timesteps_per_iteration)
        until = started + (config.min_time_s_per_iteration or 0)
        history = defaultdict(list)
        # On small matrices BLAS's threads only wait for each other, and take the workers' CPUs.
        with _blas().limit(limits=1, user_api="blas") if self._is_small else nullcontext():
            while self._steps_sampled < enough or time.monotonic() < until:
                for name, value in self._learn().items():
                    history[name].append(value)
        learners: dict[str, dict[str, float]] = {key: {} for key in self._trained}
        for qualified, values in history.items():
            key, _, name = qualified.rpartition("/")
            learners[key or self._trained[0]][name] = sum(values) / len(values)
        counts = _results.Counts(
            steps=self._steps_sampled - steps,
            steps_total=self._steps_sampled,
            steps_trained=self._steps_trained,
            agent_steps=self._agent_steps,
            episodes=self._episode_count - episodes,
            episodes_total=self._episode_count,
            workers=self._env_runners.size,
            restarts=self._env_runners.restarts,
            seconds=time.monotonic() - started,
        )
        result = _results.of_training(self._recent, counts, learners)
        self._hooks.describe(result)
        if config.evaluation_interval and (self.iteration + 1) % config.evaluation_interval == 0:
            result["evaluation"] = dict(self.evaluate())
        return result

    def cleanup(self) -> None:
        parts, self._group, self._evaluators = (self._group, self._evaluators), None, None
        for part in filter(None, parts):
            part.close()

    # Using the policy.

    def evaluate(self, episodes: int | None = None, *, seed: int | None = None) -> dict[str, Any]:
        """Play whole episodes, by default `evaluation_duration` of them, and greedily.

        Each call gets fresh episodes, unless it repeats a `seed`. If the environment has no time
        limit, a greedy policy may never finish. So an episode is cut when it is ten times as long
        as any recent one of training, or when none has ended for `evaluation_sample_timeout_s`.
        """
        self._follow_config()
        config = self._for_evaluation
        episodes = config.evaluation_duration if episodes is None else episodes
        _settings.RULES["evaluation_duration"]("episodes", episodes)
        _settings.RULES["seed"]("seed", seed)
        self._hooks.evaluating()
        self._evaluations += 1
        base = self._seed if config.seed is None else config.seed
        key = [base, _EVALUATION, self._evaluations] if seed is None else [seed, _EVALUATION]
        noise = self._noise_for_acting(config) if config.explore else None
        steps = max(_LEAST_CUT, 10 * max((each[1] for each in self._recent), default=0))
        limits = steps, config.evaluation_sample_timeout_s or math.inf
        job = (EnvRunner.play, self._policies.get_state(), int(episodes), key, noise, limits)
        rollout = self.eval_env_runner_group.ask("run", *job)
        if cut := sum(each.was_cut for each in rollout.episodes):
            notice(
                "Evaluation has cut episodes that did not end, and counts what they had earned. "
                "Set horizon to give them a time limit, or evaluation_config={'explore': True}."
            )
        result = _results.of_evaluation(list(map(_outcome, rollout.episodes)), cut)
        self._hooks.evaluated(result, rollout.metrics)
        return result

    def _policy_named(self, policy_id: str | None) -> Any:
        if policy_id in (None, DEFAULT_POLICY) and len(self._policies) == 1:
            return self._policy
        if (policy_id or DEFAULT_POLICY) not in self._policies:
            raise KeyError(f"Give one of {list(self._policies)} as the policy, not {policy_id!r}.")
        return self._policies[policy_id or DEFAULT_POLICY]

    def get_policy(self, policy_id: str | None = None) -> PolicyView:
        return PolicyView(self._policy_named(policy_id), self._acting_rng, self._noise_for_acting)

    def get_module(self, module_id: str | None = None) -> Any:
        """Return a policy as an `RLModule`, whose `forward_inference` takes batches."""
        return module_of(self._policy_named(module_id), self._noise_for_acting)

    def compute_single_action(
        self,
        observation: Any,
        state: list[Any] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        policy_id: str | None = None,
        full_fetch: bool = False,
        explore: bool | None = None,
    ) -> Any:
        """Return the action for an observation, both as the environment has them.

        As in RLlib it explores, unless `explore` is False. Given the `state` of a recurrent policy,
        or with `full_fetch`, it returns (action, next state, {}).
        """
        reply = self.get_policy(policy_id).compute_single_action(
            observation, state, prev_action=prev_action, prev_reward=prev_reward, explore=explore
        )
        return reply if full_fetch or reply[1] else reply[0]

    compute_action = compute_single_action

    def make_env(self, **env_config: Any) -> Any:
        """Make a copy of the environment as training sees it, with any changes to its config."""
        context = EnvContext({**self.config.env_config, **env_config})
        return self._env_runner_spec().source.make(context, self.config.model)[0]

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        """Return a policy's arrays by name. With `policies`, here or in the config, by policy."""
        if policies is None and not self.config.policies:
            return self.get_policy().get_weights()
        keys = self._policies if policies is None else policies
        return {key: self.get_policy(key).get_weights() for key in keys}

    def set_weights(self, weights: dict[str, Any]) -> None:
        """Take what `get_weights` returns. Policies that it lacks stay as they are."""
        is_nested = all(isinstance(own, dict) for own in weights.values())
        views = [(self.get_policy(key), weights[key]) for key in weights] if is_nested else []
        for view, own in views:
            require_same_shapes(own, view.get_weights(), "These weights")
        for view, own in views or [(self.get_policy(), weights)]:
            view.set_weights(own)

    def export_policy_model(
        self, export_dir: str | os.PathLike[str], policy_id: str | None = None
    ) -> None:
        """Write policy.npz, and a policy.py that runs it with NumPy alone."""
        _checkpoints.export(self._policy_named(policy_id), Path(export_dir))

    # Checkpoints.

    def _arrays(self) -> State:
        groups = {"policy": self._policies.get_state(), **self._learner_state}
        return {f"{group}/{name}": a for group in groups for name, a in groups[group].items()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        about = {
            "algorithm": self._name,
            "policies": self._all_spaces,
            "counts": [
                self._steps_sampled,
                self._steps_trained,
                self._episode_count,
                self._evaluations,
            ],
            "agent_steps": self._agent_steps,
            "recent": list(self._recent),
            "random": self._rng.bit_generator.state,
        }
        settings = self._resolved.to_dict()
        if isinstance(self.config.env, str):
            settings["env_creator"] = self._known_creator or get_env_creator(self.config.env)
        _checkpoints.save(checkpoint_dir, about, settings, self._arrays())

    def load_checkpoint(self, checkpoint: Any) -> None:
        about, arrays = _checkpoints.load(_checkpoints.locate(checkpoint))
        # A learner's state that one side lacks is of a policy that only the other side trains.
        own = self._arrays()
        saved, wanted = (
            {n: a for n, a in one.items() if n.startswith("policy/") or n in other}
            for one, other in ((arrays, own), (own, arrays))
        )
        require_same_shapes(saved, wanted, f"The weights in this {about['algorithm']} run")
        arrays = _checkpoints.in_own_order(about, arrays, self._policy)
        self._policies.set_state(_checkpoints.part_of(arrays, "policy"))
        for group, state in self._learner_state.items():
            for name, array in state.items():
                array[...] = arrays.get(f"{group}/{name}", array)
        counts = about["counts"]
        self._steps_sampled, self._steps_trained, self._episode_count, self._evaluations = counts
        self._agent_steps = about.get("agent_steps", self._steps_sampled)
        self._recent.clear()
        self._recent.extend(
            (each[0], each[1], each[2] if each[2:] else ()) for each in about["recent"]
        )
        self._rng.bit_generator.state = about["random"]
        self.cleanup()  # The workers' rollouts in progress use the old weights.
        self._hooks.restored()

    def restore(self, checkpoint_path: Any) -> None:
        progress = self._tune_progress
        try:
            with _checkpoints.located(checkpoint_path) as folder:
                super().restore(folder)
        except BaseException:
            self._tune_progress = progress
            raise

    restore_from_path = restore

    def save_to_path(self, path: str | os.PathLike[str] | None = None) -> str:
        return self.save(path).checkpoint.path

    @classmethod
    def from_checkpoint(
        cls, path: Any = None, *, checkpoint: Any = None, **settings: Any
    ) -> Algorithm:
        """Rebuild the algorithm that was saved, with any changes to its settings."""
        if (path is None) == (checkpoint is None):
            raise TypeError("from_checkpoint() takes one checkpoint, as `path` or as `checkpoint`.")
        with _checkpoints.located(checkpoint if path is None else path) as folder:
            return cls._from_folder(folder, settings)

    @classmethod
    def _from_folder(cls, folder: Path, settings: dict[str, Any]) -> Algorithm:
        about, arrays = _checkpoints.load(folder)
        kind: type[Algorithm] = import_algorithm(about["algorithm"])
        kind = cls if issubclass(cls, kind) else kind
        name = about["settings"].get("env")
        has_env = "env" in settings or (name is not None and get_env_creator(name) is not None)
        replaced = {*settings, "env_creator"} if has_env else {*settings}
        saved = _checkpoints.settings_in(about, arrays, replaced)
        algorithm = kind.__new__(kind)
        algorithm._known_creator = saved.pop("env_creator", None)
        # Unless these change, acting needs no environment.
        if not settings.keys() & {"env", "env_config", "policies", "normalize_actions"}:
            by_policy = about.get("policies") or {DEFAULT_POLICY: about["spaces"]}
            algorithm._known_spaces = {key: Spaces(*own) for key, own in by_policy.items()}
        kind.__init__(algorithm, kind._as_config(saved).update_from_dict(settings))
        algorithm.restore(folder)
        return algorithm


def _refuse_hooks(kind: type, names: tuple[str, ...]) -> None:
    if found := [name for name in names if hasattr(kind, name)]:
        raise ValueError(
            f"raylite does not support {kind.__name__}.{found[0]}(), and would never call it: each "
            "algorithm has its own loop and loss. Remove it. You can override step(), add "
            "callbacks, or set a custom model."
        )


def _outcome(episode: Episode) -> _results.Outcome:
    agents = [(str(agent), policy, reward) for agent, policy, reward in episode.agents]
    return episode.reward, episode.length, agents


@cache
def _blas() -> Any:
    return import_extra("threadpoolctl", "Training", "rllib").ThreadpoolController()
