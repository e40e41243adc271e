"""Starts a stage's work: as tasks, or as calls to a pool of actors that grows."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import raylite
from raylite._base.used_modules import HINT, used_modules
from raylite.data._compute import Placement
from raylite.data._task import Chain, Task

Results: TypeAlias = raylite.ObjectRefGenerator[Any]
_T = TypeVar("_T")

# More than a plain task's three, since a rebuild uses one too. A crash that repeats still ends.
_RETRIES = 10
_RESTARTS = 30
_UNREAD_ITEMS = 6  # A task pauses once it has made three blocks that the driver has not taken.
_LEAST_GROWTH_WAIT_S = 0.05
_IMPORTED = ("raylite.data", "pandas")  # Arrow imports pandas as it converts its first list.


def _named(definition: _T, name: str, chain: Chain) -> _T:
    """Give a function or a class the stage's name, and list what a fork server may preload."""
    functions = [step.function.fn for step in chain.steps if step.function is not None]
    modules = [*_IMPORTED, *(used_modules(functions) if functions else ())]
    for attribute, value in {"__name__": name, "__qualname__": name, HINT: modules}.items():
        setattr(definition, attribute, value)
    return definition


def _with_defaults(placement: Placement, **defaults: Any) -> dict[str, Any]:
    # A strategy also keeps the work out of the placement group of the program, which may be full.
    return {"num_cpus": 1, **defaults, **placement.options}


class Tasks:
    actor_count = 0
    starting: Sequence[Any] = ()

    def __init__(self, name: str, chain: Chain, placement: Placement, most: int) -> None:
        def run(task: Task, *stored: Any) -> Iterator[Any]:
            yield from chain.run(task, stored)

        options = _with_defaults(placement, max_retries=_RETRIES, scheduling_strategy="DEFAULT")
        if not chain.keeps_blocks:
            options["_generator_backpressure_num_objects"] = _UNREAD_ITEMS
        self._function = raylite.remote(**options)(_named(run, name, chain))
        self._options_fn = placement.options_fn
        self.window = most

    def submit(self, task: Task, refs: list[Any]) -> Results | None:
        fn = self._function.options(**self._options_fn()) if self._options_fn else self._function
        return fn.remote(task, *refs)  # type: ignore[no-any-return]

    def finished(self, results: Results) -> None:
        pass

    def poll(self) -> None:
        pass


@dataclass
class _Member:
    actor: Any
    constructed: Any  # The ref that is ready once it has been constructed, and then None.
    calls: int = 0


class Pool:
    """Its actors lend their CPUs while they are idle, so a pool never starves its own input."""

    def __init__(self, name: str, chain: Chain, placement: Placement, most: int) -> None:
        strategy = placement.pool
        assert strategy is not None
        options = _with_defaults(
            placement,
            max_restarts=_RESTARTS,
            max_task_retries=_RETRIES,
            scheduling_strategy="SPREAD",
            lends_idle_cpus=True,
        )
        threads = options.pop("max_concurrency", strategy.max_concurrent_calls_per_actor) or 1
        threads = threads if strategy.enable_true_multi_threading else 1
        retry_exceptions = options.pop("retry_exceptions", False)

        class Operator:
            def __init__(self) -> None:
                chain.start()

            def constructed(self) -> None:
                pass

            @raylite.method(
                retry_exceptions=retry_exceptions,
                # An actor with threads cannot lend its CPUs while a call is paused.
                _generator_backpressure_num_objects=_UNREAD_ITEMS if threads == 1 else -1,
            )
            def run(self, task: Task, *stored: Any) -> Iterator[Any]:
                yield from chain.run(task, stored)

        options.update(max_concurrency=threads, lends_cpus=threads == 1)
        self._class = raylite.remote(**options)(_named(Operator, name, chain))
        self._options_fn = placement.options_fn or dict
        self._most = most
        self._calls_each = strategy.max_tasks_in_flight_per_actor or 2 * threads
        self._members: list[_Member] = []
        self._running: dict[Results, _Member] = {}
        self._grown_at = self._may_grow_at = 0.0
        self.window = most * self._calls_each
        self._add(strategy.initial_size)

    @property
    def actor_count(self) -> int:
        return len(self._members)

    @property
    def starting(self) -> list[Any]:
        return [each.constructed for each in self._members if each.constructed is not None]

    def submit(self, task: Task, refs: list[Any]) -> Results | None:
        """Return None if no actor has room. The pool doubles if that outlasts an actor's start."""
        ready = [member for member in self._members if member.constructed is None]
        member = min(ready, key=lambda each: each.calls, default=None)
        if member is None or member.calls >= self._calls_each:
            if not self.starting and time.monotonic() >= self._may_grow_at:
                self._add(len(self._members))
            return None
        results: Results = member.actor.run.remote(task, *refs)
        member.calls += 1
        self._running[results] = member
        return results

    def finished(self, results: Results) -> None:
        self._running.pop(results).calls -= 1

    def poll(self) -> None:
        """Note the actors that have been constructed, or raise a constructor's error."""
        for member in self._members:
            if member.constructed is not None and raylite.wait([member.constructed], timeout=0)[0]:
                raylite.get(member.constructed)
                member.constructed, now = None, time.monotonic()
                self._may_grow_at = now + max(now - self._grown_at, _LEAST_GROWTH_WAIT_S)

    def release(self) -> None:
        """Let idle actors end as any does whose last handle goes, and kill the others."""
        members, self._members = self._members, []
        self._running.clear()
        for member in members:
            if member.calls or member.constructed is not None:
                raylite.kill(member.actor)

    def _add(self, count: int) -> None:
        for _ in range(min(count, self._most - len(self._members))):
            actor = self._class.options(**self._options_fn()).remote()
            self._members.append(_Member(actor, actor.constructed.remote()))
            self._grown_at = time.monotonic()
