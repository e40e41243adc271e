"""What `Executor`, `map` and the pools share: plain callables as tasks, and how many to run."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from raylite._api.objects import cluster_resources
from raylite._base.validators import show
from raylite._client.options import check_task_options, task_resources
from raylite._client.runtime import require_runtime
from raylite.remote_function import RemoteFunction

_T = TypeVar("_T")
_RECOUNT_S = 5.0


class Capacity:
    """How many tasks with these options the cluster can run at once, recounted as it grows."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._need = task_resources(options) or {"CPU": 1.0}
        self._count = 0
        self._counted_at = float("-inf")

    def __call__(self) -> int:
        now = time.monotonic()
        if now - self._counted_at > _RECOUNT_S:
            totals = cluster_resources()
            fits = min(totals.get(name, 0) / amount for name, amount in self._need.items())
            # If none fits, one is still sent, so that the node says what is missing.
            self._count, self._counted_at = max(round(fits), 1), now
        return self._count


def connect() -> None:
    """Start or attach to a node, as the first task would."""
    require_runtime()


def check_options(options: dict[str, Any]) -> None:
    check_task_options(options)
    if options.get("num_returns") not in (None, 1):
        raise ValueError(
            f"Each call here has one result, so num_returns={show(options['num_returns'])} cannot "
            "apply. Leave it out, and return a tuple."
        )


def positive(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {show(value)}.") from None
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}.")
    return number


def unwrap(function: Any) -> tuple[Any, dict[str, Any]]:
    """Return the plain function and the options of a remote function, or a callable as it is."""
    if isinstance(function, RemoteFunction):
        plain, options = function.__getstate__()
        check_options(options)
        return plain, options
    return function, {}


def as_task(
    function: Callable[..., Any], options: dict[str, Any], is_chunked: bool = False
) -> RemoteFunction:
    """Make any callable a remote function. A chunked one takes a list of argument tuples."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return run_chunk(function, *args) if is_chunked else function(*args, **kwargs)

    call.__name__ = call.__qualname__ = name_of(function)
    return RemoteFunction(call, options)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # A partial.
    return str(getattr(function, "__name__", type(function).__name__))


def run_chunk(function: Callable[..., _T], chunk: list[tuple[Any, ...]]) -> list[_T]:
    return [function(*args) for args in chunk]


def chunks(items: Iterable[_T], size: int) -> Iterator[list[_T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])
