"""Deployments, and the applications that binding them makes."""

from __future__ import annotations

import base64
import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, overload

import raylite
from raylite._base.validators import ignored, nonempty_text, optional, refused, require, show
from raylite.serve._checks import Rule, as_instance, check, limit, not_negative, positive, whole
from raylite.serve._state import Settings
from raylite.serve.config import AutoscalingConfig
from raylite.serve.schema import LoggingConfig
from raylite.util import pickling

__all__ = ["Application", "Deployment", "deployment"]

_ACTOR_OPTIONS = """
    num_cpus num_gpus memory resources accelerator_type label_selector runtime_env
""".split()  # noqa: SIM905
_AUTO = {"min_replicas": 1, "max_replicas": 100}


class Application:
    """A deployment with its arguments, from `bind`. Among another's, it becomes a handle."""

    def __init__(
        self, deployment: Deployment, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._deployment = deployment
        self._arguments = args, kwargs

    def __repr__(self) -> str:
        return f"Application({self._deployment.name})"


class Deployment:
    """A class or function that Serve runs in replicas. `@serve.deployment` makes one."""

    def __init__(self, func_or_class: Any, options: dict[str, Any]) -> None:
        if not (inspect.isclass(func_or_class) or inspect.isroutine(func_or_class)):
            raise TypeError(
                f"@serve.deployment takes a class or a function, not {show(func_or_class)}. Give "
                "options by name."
            )
        check("A deployment", options, _RULES)
        self.func_or_class: Any = func_or_class
        self._options = {name: _snapshot(value) for name, value in options.items()}
        self.name: str = options.get("name") or func_or_class.__name__
        self.user_config = self._options.get("user_config")
        self.ray_actor_options = {"num_cpus": 1, **(self._options.get("ray_actor_options") or {})}
        self._settings = self._make_settings()

    @property
    def num_replicas(self) -> int:
        return self._settings.num_replicas

    @property
    def max_ongoing_requests(self) -> int:
        return self._settings.max_ongoing_requests

    @property
    def max_queued_requests(self) -> int:
        return self._settings.max_queued_requests

    def options(self, func_or_class: Any = None, **options: Any) -> Deployment:
        """Return a copy with other options."""
        kept = dict(self._options)
        if isinstance(options.get("num_replicas"), int):
            kept.pop("autoscaling_config", None)
        if options.get("autoscaling_config") is not None and kept.get("num_replicas") != "auto":
            kept.pop("num_replicas", None)
        return Deployment(func_or_class or self.func_or_class, {**kept, **options})

    def bind(self, /, *args: Any, **kwargs: Any) -> Application:
        """Return an application that `serve.run` can deploy. The arguments go to `__init__`."""
        if (args or kwargs) and not inspect.isclass(self.func_or_class):
            raise ValueError(
                f"The deployment {self.name!r} is a function, so bind() takes no arguments. Make "
                "it a class, with an __init__ for them."
            )
        return Application(self, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"A deployment cannot be called directly. Use serve.run({self.name}.bind(...))."
        )

    def __repr__(self) -> str:
        return f"Deployment(name={self.name})"

    def _make_settings(self) -> Settings:
        given = {name: value for name, value in self._options.items() if value is not None}
        values = {name: given[name] for name in Settings.__annotations__ if name in given}
        scaling = values.pop("autoscaling_config", None)
        if values.get("num_replicas") == "auto":
            del values["num_replicas"]
            scaling = (
                scaling if isinstance(scaling, AutoscalingConfig) else {**_AUTO, **(scaling or {})}
            )
        elif scaling is not None and "num_replicas" in values:
            raise ValueError(
                f"{self.name!r} has both num_replicas={values['num_replicas']} and an "
                "autoscaling_config. Leave one out."
            )
        if scaling is not None:
            values["autoscaling_config"] = as_instance(
                AutoscalingConfig, "autoscaling_config", scaling
            )
        if "user_config" in values:
            values["user_config"] = base64.b64encode(pickling.dumps(self.user_config)).decode()
        logging = as_instance(LoggingConfig, "logging_config", given.get("logging_config", {}))
        actor = self.ray_actor_options
        needs = {
            "CPU": actor["num_cpus"],
            "GPU": actor.get("num_gpus"),
            "memory": actor.get("memory"),
        }
        return Settings(
            **values,
            log_level=logging.log_level,
            resources={k: v for k, v in {**needs, **(actor.get("resources") or {})}.items() if v},
            selects_nodes=bool(actor.get("label_selector") or actor.get("accelerator_type")),
        )


@overload
def deployment(_func_or_class: Callable[..., Any], /, **options: Any) -> Deployment: ...
@overload
def deployment(**options: Any) -> Callable[[Callable[..., Any]], Deployment]: ...
def deployment(_func_or_class: Any = None, /, **options: Any) -> Any:
    """Make a class or a function into a `Deployment`, with or without options.

    Args:
        name: By default, that of the class or function.
        num_replicas: How many processes run it, or "auto". The default is 1.
        autoscaling_config: An `AutoscalingConfig` or a dict, in place of `num_replicas`.
        max_ongoing_requests: How many requests a replica runs at once. The default is 5.
        max_queued_requests: How many may wait in each caller. More are dropped.
        ray_actor_options: A replica's resources and runtime_env. The default is one CPU.
        user_config: What `reconfigure` gets, at the start and whenever it changes.
        health_check_period_s: The time between calls of `check_health`.
        health_check_timeout_s: How long that may take, or a replica may be silent.
        graceful_shutdown_timeout_s: How long a stopping replica may take to finish its requests.
    """
    if _func_or_class is None:
        check("A deployment", options, _RULES)
        return lambda func_or_class: Deployment(func_or_class, options)
    return Deployment(_func_or_class, options)


def _snapshot(value: Any) -> Any:
    return (
        copy.deepcopy(value)
        if isinstance(value, dict) or dataclasses.is_dataclass(value)
        else value
    )


def _num_replicas(name: str, value: Any) -> None:
    if value == 0:
        raise ValueError(f"{name} must be at least 1. To scale to zero, set min_replicas=0.")
    if value != "auto":
        require(name, value, (int,), 'a whole number or "auto"')
        whole(1)(name, value)


def _actor_options(name: str, value: Any) -> None:
    require(name, value, (dict,), "a dict")
    check(name, value, dict.fromkeys(_ACTOR_OPTIONS, lambda *_: None))
    raylite.remote(**{"num_cpus": 1, **value})(type("Replica", (), {}))


_no_groups = refused("Give each replica its resources in ray_actor_options.")
_RULES: dict[str, Rule] = {
    "name": optional(nonempty_text),
    "num_replicas": optional(_num_replicas),
    "autoscaling_config": optional(lambda n, v: require(n, v, (dict, AutoscalingConfig), "a dict")),
    "max_ongoing_requests": whole(1),
    "max_queued_requests": limit,
    "ray_actor_options": optional(_actor_options),
    "user_config": lambda *_: None,
    "health_check_period_s": positive,
    "health_check_timeout_s": positive,
    "graceful_shutdown_timeout_s": not_negative,
    "max_constructor_retry_count": whole(1),
    "logging_config": optional(lambda name, value: as_instance(LoggingConfig, name, value)),
    "graceful_shutdown_wait_loop_s": ignored("a replica ends as soon as its requests have", 2, 2.0),
    "version": ignored("each serve.run makes a new version"),
    "rolling_update_percentage": ignored("a fifth of the replicas start at a time", 0.2),
    "max_surge_percent": ignored("a fifth of the replicas start at a time", 0),
    **dict.fromkeys(_ACTOR_OPTIONS, refused("Put it in ray_actor_options.")),
    "route_prefix": refused("Give it to serve.run()."),
    "max_concurrent_queries": refused("Its name is now max_ongoing_requests."),
    "max_replicas_per_node": refused("Have each replica ask for a custom resource of the nodes."),
    "placement_group_bundles": _no_groups,
    "placement_group_strategy": _no_groups,
    "placement_group_bundle_label_selector": _no_groups,
    "gang_scheduling_config": _no_groups,
    "backpressure_config": refused("A dropped request gets the status 503."),
    "request_router_config": refused("A request goes to the less busy of two replicas."),
    "deployment_actors": refused("Make a named actor, with get_if_exists=True."),
}
