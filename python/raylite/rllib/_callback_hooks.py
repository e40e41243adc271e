"""Calls the user's callbacks, and carries what they log from env runners into results."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raylite._base.validators import show
from raylite.rllib._episodes import MultiAgentEpisode, SingleAgentEpisode
from raylite.rllib._module_view import module_of
from raylite.rllib._policy import DEFAULT_POLICY
from raylite.rllib._policy_view import PolicyView
from raylite.rllib._rules import Rule
from raylite.rllib._settings import Settings
from raylite.rllib.callbacks import RLlibCallback
from raylite.rllib.utils.metrics.metrics_logger import MetricsLogger

_EVENTS = [name for name in vars(RLlibCallback) if name.startswith("on_")]
_EPISODE_EVENTS = {name for name in _EVENTS if name.startswith(("on_episode", "on_sample"))}
_RUNNER_EVENTS = {*_EPISODE_EVENTS, "on_environment_created", "on_sub_environment_created"}
_ABSENT_EVENTS = (
    "on_create_policy",
    "on_env_runners_recreated",
    "on_learn_on_batch",
    "on_postprocess_trajectory",
    "on_workers_recreated",
)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _functions(name: str, value: Any) -> None:
    if not all(map(callable, _listed(value))):
        raise TypeError(f"{name} must be a function or a list of them, not {show(value)}.")


def _classes(name: str, value: Any) -> None:
    for each in _listed(value):
        if not callable(each):
            raise TypeError(
                f"{name} must be a subclass of RLlibCallback or a list of them, not {show(each)}. "
                "Each worker makes its own."
            )
        for event in _ABSENT_EVENTS:
            if hasattr(each, event):
                raise ValueError(
                    f"raylite does not support {event}, which {show(each)} has. It calls: "
                    f"{', '.join(_EVENTS)}."
                )


RULES: dict[str, Rule] = {
    "callbacks_class": _classes,
    **{f"callbacks_{event}": _functions for event in _EVENTS},
}
DEFAULTS = dict.fromkeys(RULES)
SPELLINGS = {"callbacks": "callbacks_class", **{e: f"callbacks_{e}" for e in _EVENTS}}


class _Callbacks:
    """The functions for each event. Each gets those of the arguments that it can take."""

    def __init__(self, config: Settings) -> None:
        instances = [make() for make in _listed(config.callbacks_class)]
        self.by_event: dict[str, list[tuple[Callable[..., Any], Any]]] = {}
        for event in _EVENTS:
            unused = getattr(RLlibCallback, event)
            methods = [getattr(each, event) for each in instances if hasattr(each, event)]
            functions = [each for each in methods if getattr(each, "__func__", None) is not unused]
            if functions := functions + _listed(getattr(config, f"callbacks_{event}")):
                self.by_event[event] = [(each, _parameters(each)) for each in functions]

    def call(self, event: str, **arguments: Any) -> None:
        for function, names in self.by_event.get(event, ()):
            function(**{k: v for k, v in arguments.items() if names is None or k in names})


def _parameters(function: Callable[..., Any]) -> set[str] | None:
    found = inspect.signature(function).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in found.values()) else set(found)


class Metrics(NamedTuple):
    """What one runner's callbacks have logged since its last rollout."""

    logged: list[Any]
    episodes: list[tuple[dict[str, float], dict[str, list[Any]]]]  # custom_metrics and hist_data


class _Samples(list[Any]):
    """Parts of episodes. The older callbacks take them for one batch, and ask for its size."""

    def env_steps(self) -> int:
        return sum(map(len, self))

    count = property(env_steps)


def runner_hooks(runner: Any) -> RunnerHooks | None:
    """Return None unless a callback wants a runner's events, so that sampling pays nothing."""
    callbacks = _Callbacks(runner.config)
    return RunnerHooks(runner, callbacks) if callbacks.by_event.keys() & _RUNNER_EVENTS else None


class RunnerHooks:
    def __init__(self, runner: Any, callbacks: _Callbacks) -> None:
        self._runner, self._callbacks = runner, callbacks
        self._is_recording = bool(callbacks.by_event.keys() & _EPISODE_EVENTS)
        self._logger = MetricsLogger()
        self._logger._unsent = []
        self._context: Any = None
        self._episodes: dict[int, Any] = {}
        self._reported: dict[int, int] = {}  # How many steps earlier `samples` had of an episode.
        self._samples: list[Any] = []
        self._ended: list[Any] = []

    def _call(self, event: str, **arguments: Any) -> None:
        if event in self._callbacks.by_event:
            runner, envs = self._runner, self._runner.env
            given = {"env_runner": runner, "worker": runner, "env": envs, "base_env": envs}
            self._callbacks.call(event, metrics_logger=self._logger, **given, **arguments)

    def _call_for(self, event: str, number: int, **arguments: Any) -> None:
        if event in self._callbacks.by_event:
            self._call(
                event,
                episode=self._episodes[number],
                env_index=number,
                **self._models,
                **arguments,
            )

    @cached_property
    def _models(self) -> dict[str, Any]:
        policies, rng = self._runner.policies, np.random.default_rng()
        modules = {key: module_of(policy) for key, policy in policies.items()}
        return {
            "rl_module": modules if self._runner.config.policies else modules[DEFAULT_POLICY],
            "policies": {key: PolicyView(each, rng, float) for key, each in policies.items()},
        }

    def env_created(self, env: Any, context: Any) -> None:
        number = context.vector_index
        self._call(
            "on_sub_environment_created", sub_environment=env, env_context=context, env_index=number
        )
        self._context = context

    def envs_created(self) -> None:
        if self._context is not None:
            self._call("on_environment_created", env_context=self._context)

    def episode(self, number: int) -> Any:
        return self._episodes[number]

    def episode_started(
        self, number: int, observation: Any, info: Any, members: dict[str, Any] | None = None
    ) -> None:
        """An episode of several agents has `members`: its ids, and who plays each agent."""
        self._episodes[number] = MultiAgentEpisode() if members else SingleAgentEpisode()
        vars(self._episodes[number]).update(members or {})
        self._reported[number] = 0
        self._call_for("on_episode_created", number)
        self._episodes[number]._see(observation, info)
        self._call_for("on_episode_start", number)

    def stepped(
        self,
        number: int,
        action: Any,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
    ) -> None:
        if not self._is_recording:
            return
        episode = self._episodes[number]
        episode._step(action, observation, reward, info)
        episode.is_terminated, episode.is_truncated = (
            bool(each.get("__all__") if isinstance(each, dict) else each)
            for each in (terminated, truncated)
        )
        self._call_for("on_episode_step", number)

    def episode_ended(self, number: int) -> None:
        episode = self._episodes[number]
        episode.is_truncated = episode.is_truncated or not episode.is_terminated
        self._call_for("on_episode_end", number, prev_episode_chunks=[])
        self._ended.append((episode.custom_metrics, episode.hist_data))
        self._keep_sample(number)

    def _keep_sample(self, number: int) -> None:
        episode, start = self._episodes[number], self._reported[number]
        if "on_sample_end" in self._callbacks.by_event and len(episode) > start:
            self._samples.append(episode._since(start))
            self._reported[number] = len(episode)

    def sampled(self) -> None:
        for number in self._episodes:
            self._keep_sample(number)
        samples, self._samples = self._samples, []
        self._call("on_sample_end", samples=_Samples(samples))

    def take(self) -> Metrics:
        metrics = Metrics(self._logger._unsent or [], self._ended)
        self._logger._unsent, self._ended, self._samples = [], [], []
        self._logger._begin_iteration()
        return metrics


class _Gathered:
    """The metrics of all the runners that train, or of all that evaluate."""

    def __init__(self, logger: MetricsLogger, path: tuple[str, ...], episodes: int | None) -> None:
        self._logger, self._path = logger, path
        self._episodes: deque[Any] = deque(maxlen=episodes)

    def add(self, metrics: Metrics | None) -> None:
        if metrics is not None:
            for path, options, value in metrics.logged:
                self._logger._push((*self._path, *path), options, value)
            self._episodes.extend(metrics.episodes)

    def describe_episodes(self, result: dict[str, Any]) -> None:
        values: dict[str, list[Any]] = {}
        for custom_metrics, hist_data in self._episodes:
            for name, value in custom_metrics.items():
                values.setdefault(name, []).append(value)
            for name, items in hist_data.items():
                result.setdefault("hist_stats", {}).setdefault(name, []).extend(items)
        summary = {
            f"{name}_{method}": float(getattr(np, f"nan{method}")(np.hstack(each)))
            for name, each in values.items()
            for method in ("mean", "min", "max")
        }
        result["custom_metrics"] = result["env_runners"]["custom_metrics"] = summary


class AlgorithmHooks:
    def __init__(self, algorithm: Any) -> None:
        self._algorithm, self._callbacks = algorithm, _Callbacks(algorithm.config)
        self.logger, self._evaluation_logger = MetricsLogger(), MetricsLogger()
        recent = algorithm.config.metrics_num_episodes_for_smoothing
        self._training = _Gathered(self.logger, ("env_runners",), recent)
        self.add = self._training.add

    def _call(self, event: str, **arguments: Any) -> None:
        self._callbacks.call(
            event, algorithm=self._algorithm, metrics_logger=self.logger, **arguments
        )

    def initialized(self) -> None:
        self._call("on_algorithm_init")

    def restored(self) -> None:
        self._call("on_checkpoint_loaded")

    def describe(self, result: dict[str, Any]) -> None:
        """Add the iteration's metrics to its result."""
        self._training.describe_episodes(result)
        _merge(result, self.logger.reduce())
        self.logger._result = result

    def trained(self, result: dict[str, Any]) -> None:
        self._call("on_train_result", result=result)

    def evaluating(self) -> None:
        self._call("on_evaluate_start")

    def evaluated(self, result: dict[str, Any], metrics: Metrics | None) -> None:
        gathered = _Gathered(self._evaluation_logger, ("env_runners",), None)
        gathered.add(metrics)
        gathered.describe_episodes(result)
        _merge(result, self._evaluation_logger.reduce())
        self._call("on_evaluate_end", evaluation_metrics=result)


def _merge(result: dict[str, Any], metrics: dict[str, Any]) -> None:
    for name, value in metrics.items():
        if isinstance(value, dict) and isinstance(result.get(name), dict):
            _merge(result[name], value)
        else:
            result[name] = value
