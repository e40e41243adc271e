"""Counts a trial's iterations and time, and adds them to its results."""

from __future__ import annotations

import os
import time
from typing import Any

from raylite.tune import _session
from raylite.tune import result as keys

_SUMS = (
    (keys.TIMESTEPS_THIS_ITER, keys.TIMESTEPS_TOTAL),
    (keys.EPISODES_THIS_ITER, keys.EPISODES_TOTAL),
)
_COUNTERS = keys.TRAINING_ITERATION, keys.TIME_TOTAL_S, keys.TIMESTEPS_TOTAL, keys.EPISODES_TOTAL


def counters_in(result: dict[str, Any]) -> dict[str, Any]:
    """Return the counters in a result, from which a resumed trial continues."""
    return {name: result[name] for name in _COUNTERS if type(result.get(name)) in (int, float)}


class Progress:
    def __init__(self, counters: dict[str, Any] | None = None) -> None:
        self.counters = {keys.TRAINING_ITERATION: 0, keys.TIME_TOTAL_S: 0.0, **(counters or {})}
        self._iterations_since_restore = 0
        self._time_since_restore_s = 0.0

    def complete(self, metrics: dict[str, Any], elapsed_s: float) -> dict[str, Any]:
        """Count one more iteration, and return its result."""
        result = {name: _unwrapped(value) for name, value in metrics.items()}
        counters = self.counters
        elapsed_s = result.setdefault(keys.TIME_THIS_ITER_S, elapsed_s)
        counters[keys.TRAINING_ITERATION] += 1
        counters[keys.TIME_TOTAL_S] += elapsed_s
        for part, total in _SUMS:
            if result.get(part) is not None:
                counters[total] = counters.get(total, 0) + result[part]
        self._iterations_since_restore += 1
        self._time_since_restore_s += elapsed_s
        result.setdefault(keys.DONE, False)
        for name, count in counters.items():
            result.setdefault(name, count)
        session = _session.current
        result.update(
            trial_id="default" if session is None else session.info.trial_id,
            date=time.strftime("%Y-%m-%d_%H-%M-%S"),
            timestamp=int(time.time()),
            pid=os.getpid(),
            hostname=os.uname().nodename,
            node_ip="127.0.0.1" if session is None else session.node_ip,
            time_since_restore=self._time_since_restore_s,
            iterations_since_restore=self._iterations_since_restore,
        )
        return result


def _unwrapped(value: Any) -> Any:
    """Turn the scalars of numpy and torch into Python's, which the driver can always read."""
    if type(value) is dict:
        return {name: _unwrapped(item) for name, item in value.items()}
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return value
