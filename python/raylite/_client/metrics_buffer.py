"""Where a process keeps its metrics: an array of doubles in memory that its daemon can read.

Recording sends nothing, and what was recorded survives a kill. The daemon is told only where
each new series lies. A counter and a gauge have one slot each; a histogram has one for each
bucket, and then its sum.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import warnings
from typing import TYPE_CHECKING, NamedTuple

from raylite import exceptions
from raylite._client import runtime as _runtime
from raylite._core.node.syscalls import memfd_create
from raylite._protocol import control

if TYPE_CHECKING:
    from raylite._client.runtime import Runtime

Tags = tuple[tuple[str, str], ...]

MAX_SERIES = 1000  # Of one metric.
OVERFLOW: Tags = (("overflow", "true"),)
SLOT_BYTES = 8
UNSET = -sys.float_info.max  # A gauge before its first value, which may well be NaN.
_ORDINARY_SLOTS = 1 << 14  # The rest are for overflow series.
_SLOTS = 1 << 15


class Family(NamedTuple):
    name: str
    kind: str  # "counter", "gauge" or "histogram"
    description: str
    boundaries: tuple[float, ...]

    @property
    def width(self) -> int:
        return len(self.boundaries) + 2 if self.kind == "histogram" else 1


class MetricsBuffer:
    def __init__(self, runtime: Runtime) -> None:
        self.client = runtime.client
        self.lock = threading.RLock()
        self._slots: dict[Family, dict[Tags, int]] = {}
        self._used = 0
        fd = memfd_create("raylite-metrics")
        try:
            os.ftruncate(fd, _SLOTS * SLOT_BYTES)
            memory = mmap.mmap(fd, _SLOTS * SLOT_BYTES)
            control.send(runtime.socket, ("metrics",), [fd])
        finally:
            os.close(fd)
        self.values = memoryview(memory).cast("d")
        if not self.client.request("open_metrics"):
            _warn("the daemon is out of file descriptors", "No metric of this process")

    def slot_for(self, family: Family, tags: Tags) -> int | None:
        with self.lock:
            slots = self._slots.get(family, {})
            if tags not in slots and (len(slots) >= MAX_SERIES or self._used >= _ORDINARY_SLOTS):
                tags = OVERFLOW
                if tags not in slots:
                    warnings.warn(too_many_series(family.name), stacklevel=5)
            if tags not in slots:
                if self._used + family.width > _SLOTS:
                    _warn("this process has too many metrics", "No further metric")
                    return None
                slot, self._used = self._used, self._used + family.width
                if family.kind == "gauge":
                    self.values[slot] = UNSET
                self.client.tell("add_series", slot, tuple(family), tags)
                slots[tags] = slot
                self._slots[family] = slots
            return slots[tags]

    def close(self) -> None:
        """It takes no lock, since after a fork the holder of that is gone."""
        self.values = memoryview(bytearray(self.values.nbytes)).cast("d")


_opening = threading.RLock()


def _renew_lock() -> None:
    global _opening
    _opening = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def place(family: Family, tags: Tags) -> tuple[MetricsBuffer, int] | None:
    """Return the sheet and first slot of a series, or else warn that it cannot be recorded."""
    runtime = _runtime.current
    if runtime is None or runtime.client.closed:
        _warn("this process is not connected. Call init() first", "No metric")
        return None
    try:
        if runtime.metrics_buffer is None:
            with _opening:
                if runtime.metrics_buffer is None:
                    runtime.metrics_buffer = MetricsBuffer(runtime)
        slot = runtime.metrics_buffer.slot_for(family, tags)
    except (OSError, exceptions.RayError) as error:  # A metric must not fail the work it measures.
        _warn(f"of {error!r}", "No metric")
        return None
    return None if slot is None else (runtime.metrics_buffer, slot)


def too_many_series(name: str) -> str:
    return (
        f"There is no room for more combinations of tags in the metric {name!r}, so new ones are "
        f'counted together, under overflow="true". Keep each metric below {MAX_SERIES}: do not '
        "use ids as tags."
    )


def _warn(cause: str, what: str) -> None:
    warnings.warn(f"{what} is recorded, because {cause}.", stacklevel=5)
