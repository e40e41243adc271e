"""Your own counters, gauges and histograms, which the dashboard serves at /metrics.

Metrics of one name are added up over all processes and nodes. They can be made anywhere, and be
passed to tasks and actors.
"""

from __future__ import annotations

import math
import os
import re
import threading
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, TypeVar

from raylite import exceptions
from raylite._base.validators import require, show
from raylite._client.metrics_buffer import MetricsBuffer, warn_unrecorded
from raylite._client.runtime import connected_runtime
from raylite._protocol.metrics import MAX_SERIES, Family, Tags

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]

_Self = TypeVar("_Self", bound="Metric")
_MAX_BOUNDARIES = 500
_MAX_CHARACTERS = 256

_opening = threading.RLock()  # Held while this process opens its metrics buffer.


class Metric:
    """What the three kinds share.

    Args:
        name: Letters, digits and underscores. Prometheus gets it with `ray_` in front.
        description: Prometheus's help text.
        tag_keys: The tags that each value must have, by default or in the call.
    """

    _kind: Literal["counter", "gauge", "histogram"]

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        require("A metric's name", name, (str,), "a string")
        require("description", description, (str,), "a string")
        if not name:
            raise ValueError("A metric's name cannot be empty. Give one such as 'requests'.")
        self._tag_keys = tag_keys or ()
        require("tag_keys", self._tag_keys, (tuple,), "a tuple of strings")
        for key in self._tag_keys:
            require("Each of tag_keys", key, (str,), "a string")
        self._is_valid = re.fullmatch(r"(?a)(?!\d)[\w:]{1,256}", name) is not None
        if not self._is_valid:
            warnings.warn(
                f"The metric {show(name)} is not recorded. Name it with up to 256 letters, digits "
                "and underscores, and no digit first.",
                stacklevel=2,
            )
        self._description = description
        self._family = Family(name, self._kind, _text(description), ())
        self._default_tags: dict[str, str] = {}
        self._places: dict[Any, tuple[MetricsBuffer, int]] = {}

    def set_default_tags(self: _Self, default_tags: dict[str, str]) -> _Self:
        """Set the tags that a call need not give, and return this metric."""
        _check_tags(default_tags)
        for key in default_tags:
            if key not in self._tag_keys:
                raise ValueError(f"{key!r} is not among the tag_keys {self._tag_keys}. Add it.")
        self._default_tags, self._places = dict(default_tags), {}
        return self

    @property
    def info(self) -> dict[str, Any]:
        return {
            "name": self._family.name,
            "description": self._description,
            "tag_keys": self._tag_keys,
            "default_tags": dict(self._default_tags),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_places": {}}

    def _place(self, tags: dict[str, str] | None) -> tuple[MetricsBuffer, int] | None:
        try:
            place = self._places[tuple(tags.items()) if tags else ()]
            if not place[0].client.closed:
                return place
        except (KeyError, TypeError, AttributeError):
            pass
        labels = self._labels(tags or {})
        found = _find_slot(self._family, labels) if self._is_valid else None
        if found is not None:
            if len(self._places) > 2 * MAX_SERIES:
                self._places = {}
            self._places[tuple(tags.items()) if tags else ()] = found
        return found

    def _labels(self, tags: dict[str, str]) -> Tags:
        _check_tags(tags)
        tags = {**self._default_tags, **tags}
        if missing := [key for key in self._tag_keys if key not in tags]:
            raise ValueError(
                f"The metric {self._family.name!r} lacks a value for the tags {missing}. Pass it "
                "in tags, or to set_default_tags()."
            )
        return tuple(sorted({_label(key): _text(value) for key, value in tags.items()}.items()))


class Counter(Metric):
    """A total that only grows."""

    _kind = "counter"

    def inc(self, value: float = 1.0, tags: dict[str, str] | None = None) -> None:
        if type(value) is not float and type(value) is not int:
            value = _number(value)
        if not 0 < value < math.inf:
            raise ValueError(f"A counter grows by a finite value above 0, not by {value}.")
        if place := self._place(tags):
            buffer, slot = place
            with buffer.lock:
                buffer.values[slot] += value


class Gauge(Metric):
    """A level: the sum of what each living process has set last.

    When the last such process ends, its value stays.
    """

    _kind = "gauge"

    def set(self, value: float | None, tags: dict[str, str] | None = None) -> None:
        """None changes nothing."""
        if value is None:
            return
        if type(value) is not float:
            value = _number(value)
        if place := self._place(tags):
            buffer, slot = place
            with buffer.lock:
                buffer.values[slot] = value


class Histogram(Metric):
    """Counts values in buckets. `boundaries` are their upper ends, which they include."""

    _kind = "histogram"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(name, description, tag_keys)
        if boundaries is None or not 0 < len(boundaries) <= _MAX_BOUNDARIES:
            raise ValueError(
                f"A histogram needs from 1 to {_MAX_BOUNDARIES} boundaries, not "
                f"{show(boundaries)}. Pass some, such as boundaries=[0.1, 1, 10]."
            )
        ends = {_number(each, "Each of boundaries") for each in boundaries}
        if not all(end > 0 for end in ends):
            raise ValueError(f"boundaries must all be above 0, unlike {show(boundaries)}.")
        self.boundaries = boundaries
        self._family = self._family._replace(boundaries=tuple(sorted(ends - {math.inf})))

    def observe(self, value: float, tags: dict[str, str] | None = None) -> None:
        """A value that is not finite goes in the last bucket, and is left out of the sum."""
        if type(value) is not float:
            value = _number(value)
        if place := self._place(tags):
            buffer, slot = place
            ends = self._family.boundaries
            is_finite = value - value == 0
            bucket = bisect_left(ends, value) if is_finite else len(ends)
            with buffer.lock:
                buffer.values[slot + bucket] += 1
                if is_finite:
                    buffer.values[slot + len(ends) + 1] += value

    @property
    def info(self) -> dict[str, Any]:
        return {**super().info, "boundaries": self.boundaries}


def _find_slot(family: Family, tags: Tags) -> tuple[MetricsBuffer, int] | None:
    """Return the buffer and first slot of a series, or else warn that it cannot be recorded."""
    runtime = connected_runtime()
    if runtime is None:
        warn_unrecorded("this process is not connected. Call init() first", "No metric")
        return None
    try:
        if runtime.metrics_buffer is None:
            with _opening:
                if runtime.metrics_buffer is None:
                    runtime.metrics_buffer = MetricsBuffer(runtime.client, runtime.socket)
        slot = runtime.metrics_buffer.slot_for(family, tags)
    except (OSError, exceptions.RayError) as error:  # A metric must not fail the work it measures.
        warn_unrecorded(f"of {error!r}", "No metric")
        return None
    return None if slot is None else (runtime.metrics_buffer, slot)


def _renew_lock() -> None:
    global _opening
    _opening = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _number(value: Any, name: str = "A metric's value") -> float:
    if not isinstance(value, (int, Real)):
        require(name, value, (float,), "a number")
    return float(value)


def _check_tags(tags: Any) -> None:
    require("tags", tags, (dict,), "a dict from strings to strings")
    for key, value in tags.items():
        if type(key) is not str or type(value) is not str:
            require("A tag's key", key, (str,), "a string")
            require(f"The tag {key!r}", value, (str,), "a string")


def _label(key: str) -> str:
    """Return a name that Prometheus accepts, and does not keep for itself."""
    name = re.sub(r"(?a)\W", "_", key[:_MAX_CHARACTERS])
    return f"tag_{name}" if re.match(r"\d|__|le$|$", name) else name


def _text(text: str) -> str:
    return text[:_MAX_CHARACTERS].encode(errors="backslashreplace").decode()
