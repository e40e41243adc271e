"""The interface of schedulers."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

from raylite._base.validators import nonempty_text, optional
from raylite.tune._config import check_mode
from raylite.tune._values import number, score
from raylite.tune.result import DEFAULT_METRIC
from raylite.tune.trial import Trial

if TYPE_CHECKING:
    from raylite.tune._controller import Controller

__all__ = ["FIFOScheduler", "TrialScheduler"]


class TrialScheduler:
    """Decides, at each result, whether a trial goes on, and which trial runs when there is room.

    `tune_controller` has `get_trials`, `get_live_trials`, `get_trial`, `pause_trial` and
    `stop_trial`. When an experiment is restored, the scheduler is given the same `on_...` calls
    again, and its answers are ignored.
    """

    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    STOP = "STOP"
    NOOP = "NOOP"

    _metric: str | None = None
    _lookahead: float = 16  # How many waiting trials it has to choose from.

    @property
    def metric(self) -> str | None:
        return self._metric

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Take the experiment's metric and mode. Return False if they conflict with its own."""
        self._metric = self._metric or metric
        return metric in (None, self._metric)

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        """A trial has been made."""

    def on_trial_result(
        self, tune_controller: Controller, trial: Trial, result: dict[str, Any]
    ) -> str:
        """Return `CONTINUE`, `PAUSE` or `STOP`. Nested keys are flattened to "a/b"."""
        return TrialScheduler.CONTINUE

    def on_trial_complete(
        self, tune_controller: Controller, trial: Trial, result: dict[str, Any]
    ) -> None:
        """A running trial has ended or was stopped. The result is its last, or is empty."""

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        """A trial has failed for good."""

    def on_trial_remove(self, tune_controller: Controller, trial: Trial) -> None:
        """A pending or paused trial was stopped."""

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        """Return a pending or paused trial, or None. Paused ones wait until no new ones come."""
        roster = tune_controller.roster
        if (pending := roster.first(Trial.PENDING)) or tune_controller.expects_more:
            return pending
        return roster.first(Trial.PAUSED)

    def debug_string(self) -> str:
        """Return lines for the status."""
        return ""

    def _check(self) -> None:
        """Raise if it cannot work, now that it has the experiment's metric and mode."""


class FIFOScheduler(TrialScheduler):
    """Runs each trial to its end, in order."""

    _lookahead: float = 0


class _RankingScheduler(FIFOScheduler):
    """Compares trials by a metric, at like values of `time_attr`."""

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        nonempty_text("time_attr", time_attr)
        optional(nonempty_text)("metric", metric)
        check_mode(mode)
        self._time_attr = time_attr
        self._metric = metric
        self._mode = mode
        self._has_warned = False

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._mode = self._mode or mode
        agrees = super().set_search_properties(metric, mode) and mode in (None, self._mode)
        if self._mode and not self._metric:
            self._metric = DEFAULT_METRIC
        return agrees

    def _check(self) -> None:
        if not self._mode:
            raise ValueError(
                f"{type(self).__name__} needs a metric and a mode ('min' or 'max'). Give them to "
                "it, or to TuneConfig."
            )

    def _score(self, result: dict[str, Any]) -> float:
        """Greater is better. It is minus infinity if the metric is NaN or missing."""
        return score(result, str(self._metric), str(self._mode))

    def _time(self, result: dict[str, Any]) -> float:
        """It is NaN, and so reaches no milestone, if `time_attr` is missing."""
        time = number(result, self._time_attr)
        if math.isnan(time) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{type(self).__name__} lets trials run on while their results lack its "
                f"time_attr, {self._time_attr!r}. Report that, or use 'training_iteration'.",
                stacklevel=1,
            )
        return time


def _quantile(ordered: list[float], share: float) -> float:
    """Interpolate between the two nearest of these sorted scores, which may be infinite."""
    index, weight = divmod((len(ordered) - 1) * share, 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    return low if not weight or low == high or math.isinf(low) else low + (high - low) * weight
