"""Chooses a deployment's number of replicas from its load. Time is an input."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from statistics import fmean

from raylite.serve.config import AutoscalingConfig

_AGGREGATES: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "max": max, "min": min}
_SAMPLES = 100  # In one look-back period, at most.


class Autoscaler:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque()
        self._direction = 0
        self._since = 0.0  # Since when the load has asked for a change in that direction.

    def decide(self, config: AutoscalingConfig, count: int, load: float, now: float) -> int:
        """Return the number of replicas to have, given `count` and the requests that go on."""
        samples, period_s = self._samples, config.look_back_period_s
        while samples and now - samples[0][0] > period_s:
            samples.popleft()
        if not samples or now - samples[-1][0] >= period_s / _SAMPLES:
            samples.append((now, load))
        least = max(config.min_replicas, 1 if load else 0)
        if count < least:  # Requests wait, and no replica is there to take them.
            self._direction = 0
            return least
        level = _AGGREGATES[config.aggregation_function]([value for _, value in samples])
        ideal = min(
            max(math.ceil(level / config.target_ongoing_requests), least), config.max_replicas
        )
        direction = (ideal > count) - (ideal < count)
        if direction != self._direction:
            self._direction, self._since = direction, now
        if direction > 0:
            delay_s = config.upscale_delay_s
            factor = config.upscaling_factor or config.upscale_smoothing_factor
        else:
            delay_s = config.downscale_delay_s
            factor = config.downscaling_factor or config.downscale_smoothing_factor
            if count > 1:
                least = max(least, 1)  # The last replica goes in a step of its own.
            elif config.downscale_to_zero_delay_s is not None:
                delay_s = config.downscale_to_zero_delay_s
        if not direction or now - self._since < delay_s:
            return count
        self._direction = 0
        step = max(round((factor or config.smoothing_factor) * abs(ideal - count)), 1)
        return min(max(count + direction * step, least), config.max_replicas)
