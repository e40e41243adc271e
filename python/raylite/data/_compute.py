"""Where an operator runs: on tasks or on a pool of actors, how many, and with what resources."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import raylite
from raylite._base.validators import ignored, require, show


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        require(name, value, (int,), "an integer")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, not {value}.")
    return int(value)


@dataclass(frozen=True)
class TaskPoolStrategy:
    """Runs at most `size` tasks at once."""

    size: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            check_count("size", self.size)


class ActorPoolStrategy:
    """A pool that begins with `initial_size` actors, and grows to `max_size` while work waits."""

    def __init__(
        self,
        *,
        size: int | None = None,
        min_size: int | None = None,
        max_size: float | None = None,
        initial_size: int | None = None,
        max_tasks_in_flight_per_actor: int | None = None,
        max_concurrent_calls_per_actor: int | None = None,
        enable_true_multi_threading: bool | None = None,
        max_num_output_bytes_per_actor: int | None = None,
        max_num_outputs_per_actor: int | None = None,
        max_input_bytes_per_actor: int | None = None,
    ) -> None:
        bounded = ignored("one budget of bytes bounds all the stages")
        bounded("max_num_output_bytes_per_actor", max_num_output_bytes_per_actor)
        bounded("max_num_outputs_per_actor", max_num_outputs_per_actor)
        bounded("max_input_bytes_per_actor", max_input_bytes_per_actor)
        if size is not None:
            if (min_size, max_size, initial_size) != (None, None, None):
                raise ValueError("Give size, or min_size, max_size and initial_size, but not both.")
            min_size = max_size = check_count("size", size)
        self.min_size = 1 if min_size is None else check_count("min_size", min_size)
        self.initial_size = self.min_size
        if initial_size is not None:
            self.initial_size = check_count("initial_size", initial_size, self.min_size)
        self.max_size = float("inf")
        if max_size not in (None, self.max_size):
            self.max_size = check_count("max_size", max_size, self.initial_size)
        if max_tasks_in_flight_per_actor is not None:
            check_count("max_tasks_in_flight_per_actor", max_tasks_in_flight_per_actor)
        self.max_tasks_in_flight_per_actor = max_tasks_in_flight_per_actor
        self.max_concurrent_calls_per_actor = max_concurrent_calls_per_actor
        self.enable_true_multi_threading = bool(enable_true_multi_threading)

    def __repr__(self) -> str:
        return f"ActorPoolStrategy(min_size={self.min_size}, max_size={self.max_size})"


@dataclass(frozen=True)
class Placement:
    """An operator's checked `compute`, `concurrency` and options of tasks or actors."""

    options: dict[str, Any] = field(default_factory=dict)
    pool: ActorPoolStrategy | None = None
    max_tasks: int | None = None
    options_fn: Callable[[], dict[str, Any]] | None = None  # Called for each task or actor.

    @property
    def resources(self) -> dict[str, float]:
        """What one task or actor holds."""
        options = self.options
        named = {"GPU": options.get("num_gpus"), "memory": options.get("memory")}
        amounts = {"CPU": options.get("num_cpus", 1), **named, **options.get("resources", {})}
        return {name: amount for name, amount in amounts.items() if amount}

    @property
    def most(self) -> float:
        return self.pool.max_size if self.pool else self.max_tasks or float("inf")


def placement(
    is_class: bool = False,
    *,
    compute: Any = None,
    concurrency: Any = None,
    ray_remote_args: dict[str, Any] | None = None,
    ray_remote_args_fn: Callable[[], dict[str, Any]] | None = None,
    **options: Any,
) -> Placement:
    strategy = _strategy(is_class, compute, concurrency)
    given = {**(ray_remote_args or {}), **{k: v for k, v in options.items() if v is not None}}
    if given.get("num_cpus") == 1:
        del given["num_cpus"]  # The default, and only equal options let two operators share a task.
    if "num_returns" in given:
        raise ValueError("An operator decides num_returns itself. Leave it out.")
    pool = strategy if isinstance(strategy, ActorPoolStrategy) else None
    if checked := {k: v for k, v in given.items() if not (pool and k == "retry_exceptions")}:
        raylite.remote(**checked)(type("Operator", (), {}) if pool else lambda: None)
    return Placement(given, pool, getattr(strategy, "size", None), ray_remote_args_fn)


def _strategy(is_class: bool, compute: Any, size: Any) -> ActorPoolStrategy | TaskPoolStrategy:
    if compute in ("tasks", "actors"):
        if compute == "tasks" and is_class:
            compute = TaskPoolStrategy()
        else:
            is_class, compute = compute == "actors", None
    if compute is not None:
        kinds = (ActorPoolStrategy, TaskPoolStrategy)
        require("compute", compute, kinds, "an ActorPoolStrategy or a TaskPoolStrategy")
        if is_class and isinstance(compute, TaskPoolStrategy):
            raise ValueError("A class needs actors. Pass compute=ActorPoolStrategy(size=...).")
        ignored("compute is given too")("concurrency", size)
        return compute  # type: ignore[no-any-return]
    if not isinstance(size, (tuple, list)):
        size = None if size is None else check_count("concurrency", size)
        return ActorPoolStrategy(size=size) if is_class else TaskPoolStrategy(size)
    if not is_class or len(size) not in (2, 3):
        raise ValueError(
            "concurrency must be a number or, for a class, (min, max) or (min, max, initial), not "
            f"{show(size)}."
        )
    return ActorPoolStrategy(min_size=size[0], max_size=size[1], initial_size=[*size, None][2])
