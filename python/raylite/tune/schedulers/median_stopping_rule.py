"""The median stopping rule."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from raylite._training.checks import check_count, check_number
from raylite.tune.schedulers.trial_scheduler import TuneController, _quantile, _RankingScheduler
from raylite.tune.trial import Trial

__all__ = ["MedianStoppingRule"]

_COMPARED_TRIALS = 1000  # Only the latest trials are compared, to bound a result's cost.


@dataclass
class _Curve:
    times: list[float] = field(default_factory=list)  # Sorted, from the grace period on.
    sums: list[float] = field(default_factory=list)
    best: float = -math.inf
    slice_start: float = 0.0
    has_lost: bool = False

    def mean_until(self, time: float) -> float | None:
        """Return the mean score up to `time`, or None if the trial has not got that far."""
        count = bisect_right(self.times, time)
        return self.sums[count - 1] / count if count and self.times[-1] >= time else None


class MedianStoppingRule(_RankingScheduler):
    """Stops a trial whose best value is worse than the median of the others' means so far.

    Args:
        grace_period: No trial is stopped, and no value is averaged, before this `time_attr`.
        min_samples_required: How many others must have got as far.
        min_time_slice: If above 0, a trial that has too few to compare with pauses after this
            long, to let others run.
        hard_stop: False pauses a losing trial instead, until all others have ended.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("grace_period", grace_period, 0)
        check_count("min_samples_required", min_samples_required, 1)
        check_number("min_time_slice", min_time_slice, 0)
        self._grace_period = grace_period
        self._min_samples = min_samples_required
        self._min_time_slice = min_time_slice
        self._is_hard = hard_stop
        self._lookahead = 1 if min_time_slice else 0
        self._curves: dict[str, _Curve] = {}
        self._recent: list[_Curve] = []
        self._stopped_count = 0

    def on_trial_result(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> str:
        time, score = self._time(result), self._score(result)
        curve = self._add(trial, time, score)
        if not time >= self._grace_period or curve.has_lost:
            return self.CONTINUE
        others = (other.mean_until(time) for other in self._recent if other is not curve)
        means = sorted(mean for mean in others if mean is not None)
        if score > -math.inf and len(means) < self._min_samples:
            is_due = 0 < self._min_time_slice <= time - curve.slice_start
            if is_due and tune_controller.has_waiting_trials:
                curve.slice_start = time
                return self.PAUSE
        elif score == -math.inf or curve.best < _quantile(means, 0.5):
            curve.has_lost = True
            self._stopped_count += 1
            return self.STOP if self._is_hard or score == -math.inf else self.PAUSE
        return self.CONTINUE

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        if result:
            self._add(trial, self._time(result), self._score(result))
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._curves.pop(trial.trial_id, None)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self.on_trial_remove(tune_controller, trial)

    def debug_string(self) -> str:
        return f"The median rule has stopped {self._stopped_count} trials early"

    def _add(self, trial: Trial, time: float, score: float) -> _Curve:
        if (curve := self._curves.get(trial.trial_id)) is None:
            curve = self._curves[trial.trial_id] = _Curve()
            self._recent = [*self._recent[1 - _COMPARED_TRIALS :], curve]
        curve.best = max(curve.best, score)
        # A trial that goes on from a checkpoint repeats some times.
        if time >= self._grace_period and (not curve.times or time > curve.times[-1]):
            total = (curve.sums[-1] if curve.sums else 0) + score
            curve.times.append(time)
            curve.sums.append(-math.inf if math.isnan(total) else total)
        return curve
