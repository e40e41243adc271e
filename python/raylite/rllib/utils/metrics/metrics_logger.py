"""Collects the values that callbacks log, and reduces them for a result."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from raylite._base.validators import show, suggest
from raylite.rllib._rules import merged

__all__ = ["MetricsLogger"]

Key = str | tuple[str, ...] | None

_REDUCERS: dict[str, Callable[[Any], Any]] = {
    "mean": np.nanmean,
    "min": np.nanmin,
    "max": np.nanmax,
    "sum": np.nansum,
}
_ABSENT = object()
_RUNNING = ("ema", "lifetime_sum")  # These hold one value, and are never cleared.
_METHODS = (*_REDUCERS, *_RUNNING, "percentiles", "item", "item_series")


class _Series:
    def __init__(self, method: str, window: int | None, ema_coeff: float, ranks: Any) -> None:
        self.options = method, window, ema_coeff, ranks
        self.values: deque[Any] = deque(maxlen=1 if method in (*_RUNNING, "item") else window)

    def push(self, value: Any) -> None:
        method, _, ema_coeff, _ = self.options
        if method in _RUNNING and self.values:
            if math.isnan(value):
                return
            old = self.values[0]
            if not math.isnan(old):
                value = old + (ema_coeff * (value - old) if method == "ema" else value)
        self.values.append(value)

    def peek(self) -> Any:
        (method, _, _, ranks), values = self.options, list(self.values)
        if method == "item_series":
            return values
        if method == "percentiles":
            return {
                rank: float(np.nanpercentile(values, rank)) if values else None for rank in ranks
            }
        if method == "item":
            return values[0] if values else None
        if np.isnan(values).all():
            return math.nan
        return values[0] if method in _RUNNING else _REDUCERS[method](values).item()


class MetricsLogger:
    """What is logged in any worker is reduced as one series, in the order in which it arrives."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, ...], _Series] = {}
        self._unsent: list[Any] | None = None  # In an env runner, what the learner has not seen.
        self._result: dict[str, Any] = {}  # The algorithm's latest, which `peek` sees too.

    def log_value(
        self,
        key: Key,
        value: Any,
        *,
        reduce: str | None = None,
        window: float | None = None,
        ema_coeff: float | None = None,
        percentiles: Any = None,
        clear_on_reduce: bool | None = None,
    ) -> None:
        """Add a value to the series of this key. A tuple as the key nests it in the result.

        Args:
            reduce: "ema", which is the default, or "mean", which is the default with a window.
                Also "min", "max", "sum", "lifetime_sum", "percentiles", "item" and "item_series".
            window: How many of the latest values count. With none, those of one iteration do.
        """
        method = reduce or ("ema" if window is None else "mean")
        if method == "sum" and clear_on_reduce is False:
            method = "lifetime_sum"
        if method not in _METHODS:
            raise ValueError(
                f"{key!r} cannot be reduced by {reduce!r}. {suggest(reduce, _METHODS)}"
            )
        if window is not None and (method in _RUNNING or not window >= 1):
            raise ValueError(
                f"{key!r} cannot have window={window!r} with reduce={method!r}. A window is 1 or "
                "more, and goes with a method such as 'mean'."
            )
        if not method.startswith("item"):
            value = _number(key, value)
        size = None if window in (None, math.inf) else int(window)
        ranks = percentiles if isinstance(percentiles, list) else [0, 50, 75, 90, 95, 99, 100]
        self._push(_path(key), (method, size, ema_coeff or 0.01, ranks), value)

    def log_dict(self, value_dict: dict[str, Any], *, key: Key = None, **options: Any) -> None:
        """Log each leaf of a nested dict."""
        for name, value in value_dict.items():
            path = (*_path(key), name)
            if isinstance(value, dict):
                self.log_dict(value, key=path, **options)
            else:
                self.log_value(path, value, **options)

    @contextmanager
    def log_time(self, key: Key, **options: Any) -> Iterator[None]:
        """Log the seconds that a `with` block takes."""
        started = time.perf_counter()
        yield
        self.log_value(key, time.perf_counter() - started, **options)

    def peek(self, key: Key = None, default: Any = None) -> Any:
        """Return the reduced value of a key, or a dict of all that lies under it."""
        path = _path(key)
        if path in self._series:
            return self._series[path].peek()
        logged, reported = self._under(path), self._reported(path)
        if reported is _ABSENT:
            return logged or default
        return merged(reported, logged) if logged else reported

    def _reported(self, path: tuple[str, ...]) -> Any:
        found: Any = self._result
        for name in path:
            found = found.get(name, _ABSENT) if isinstance(found, dict) else _ABSENT
        return found

    def _under(self, path: tuple[str, ...]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for own, series in self._series.items():
            if own[: len(path)] == path:
                branch = found
                for name in own[len(path) : -1]:
                    branch = branch.setdefault(name, {})
                branch[own[-1]] = series.peek()
        return found

    def reduce(self) -> dict[str, Any]:
        """Return all reduced values, and begin a new iteration."""
        reduced = self._under(())
        self._begin_iteration()
        return reduced

    compile = reduce

    def __contains__(self, key: Key) -> bool:
        path = _path(key)
        is_logged = any(own[: len(path)] == path for own in self._series)
        return is_logged or self._reported(path) is not _ABSENT

    def _begin_iteration(self) -> None:
        for series in self._series.values():
            method, window, _, _ = series.options
            if window is None and method not in _RUNNING:
                series.values.clear()

    def _push(self, path: tuple[str, ...], options: Any, value: Any) -> None:
        if path not in self._series:
            for own in self._series:
                if own[: len(path)] == path[: len(own)]:
                    raise ValueError(f"The metrics {own} and {path} overlap. Rename one.")
            self._series[path] = _Series(*options)
        series = self._series[path]
        series.push(value)
        if self._unsent is not None:
            self._unsent.append((path, series.options, value))


def _path(key: Key) -> tuple[str, ...]:
    if key is None:
        return ()
    return tuple(key) if isinstance(key, (tuple, list)) else (key,)


def _number(key: Key, value: Any) -> Any:
    try:
        number = np.asarray(value.item() if hasattr(value, "item") else value).item()
    except (ValueError, RuntimeError):
        number = None
    if not isinstance(number, (int, float)):
        raise TypeError(
            f"The metric {key!r} must be one number, not {show(value)}. For anything else, log it "
            "with reduce='item' or 'item_series'."
        )
    return number
