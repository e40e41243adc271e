"""Asynchronous successive halving (ASHA)."""

from __future__ import annotations

import math
from bisect import insort
from dataclasses import dataclass, field
from typing import Any

from raylite._training.checks import check_count, check_number
from raylite.tune.schedulers.trial_scheduler import TuneController, _quantile, _RankingScheduler
from raylite.tune.trial import Trial

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler"]


@dataclass
class _Rung:
    milestone: float
    scores: list[float] = field(default_factory=list)  # Sorted.


@dataclass
class _Bracket:
    rungs: list[_Rung]
    weight: float
    trial_count: int = 0


class AsyncHyperBandScheduler(_RankingScheduler):
    """At each rung, stops a trial unless it is in the best `1 / reduction_factor` of the trials
    that reached the rung before. No trial waits, and none needs checkpoints.

    Args:
        max_t: The value of `time_attr` at which every trial stops, if `stop_last_trials`.
        grace_period: The first rung. Each next one is `reduction_factor` times further on.
        brackets: Each further bracket leaves out one more of the first rungs. One with a rung
            fewer gets 1/e as many trials.
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("max_t", max_t, 1e-9, 1e18)
        check_number("grace_period", grace_period, 1e-9, max_t)
        check_number("reduction_factor", reduction_factor, 1.001)
        check_count("brackets", brackets, 1)
        count = int(math.log(max_t / grace_period, reduction_factor) + 1e-9) + 1
        milestones = [grace_period * reduction_factor**power for power in range(count)]
        self._brackets = [
            _Bracket([_Rung(each) for each in milestones[skipped:]], math.exp(-skipped))
            for skipped in range(brackets)
        ]
        self._max_t = max_t if stop_last_trials else math.inf
        self._share = 1 - 1 / reduction_factor
        self._ahead: dict[str, list[_Rung]] = {}  # The rungs that each live trial has yet to pass.
        self._stopped_count = 0

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        # Not at random, so that a restored experiment has the same brackets.
        bracket = min(self._brackets, key=lambda each: (each.trial_count + 0.5) / each.weight)
        bracket.trial_count += 1
        self._ahead[trial.trial_id] = list(bracket.rungs)

    def on_trial_result(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> str:
        time = self._time(result)
        if time >= self._max_t:
            return self.STOP
        if self._passes(trial, time, self._score(result)):
            return self.CONTINUE
        self._stopped_count += 1
        return self.STOP

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        if result:
            self._passes(trial, self._time(result), self._score(result))
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._ahead.pop(trial.trial_id, None)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self.on_trial_remove(tune_controller, trial)

    def debug_string(self) -> str:
        sign = 1 if self._mode == "max" else -1
        lines = [f"ASHA has stopped {self._stopped_count} trials early"]
        for number, bracket in enumerate(self._brackets):
            cutoffs = [
                f"{sign * _quantile(rung.scores, self._share):.4g}" if rung.scores else "-"
                for rung in bracket.rungs
            ]
            rungs = ", ".join(
                f"{rung.milestone:g}: {cutoff}"
                for rung, cutoff in zip(bracket.rungs, cutoffs, strict=True)
            )
            lines.append(f"Bracket {number}: {bracket.trial_count} trials, cutoffs at {rungs}")
        return "\n".join(lines)

    def _passes(self, trial: Trial, time: float, score: float) -> bool:
        """Record the score at the highest rung that the trial has newly reached, if any."""
        ahead, rung = self._ahead[trial.trial_id], None
        while ahead and ahead[0].milestone <= time:
            rung = ahead.pop(0)
        if rung is None:
            return True
        cutoff = _quantile(rung.scores, self._share) if rung.scores else -math.inf
        insort(rung.scores, score)
        return score > -math.inf and score >= cutoff


ASHAScheduler = AsyncHyperBandScheduler
