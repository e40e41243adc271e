"""The settings of a search, and of resuming one. Each is checked where it is given."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from typing import Any

from raylite._base.validators import flag, nonempty_text, optional
from raylite._training.checks import check_count, check_function, check_mode, seconds


@dataclass
class TuneConfig:
    """How to search.

    Args:
        metric: The key in results that says how good a trial is. "a/b" names a nested key.
        mode: Whether the metric's "min" or its "max" is best.
        search_alg: A `Searcher`, or its name. The default is grid and random search.
        scheduler: A `TrialScheduler`, or its name. The default runs each trial to its end.
        num_samples: How many configs to try, or how often to repeat a grid. -1 means no limit.
        max_concurrent_trials: The default is as many as the resources allow.
        time_budget_s: When this has passed, all trials are stopped.
        reuse_actors: Whether a process may run one trial after another.
    """

    mode: str | None = None
    metric: str | None = None
    search_alg: Any = None
    scheduler: Any = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    reuse_actors: bool = False
    trial_name_creator: Any = None
    trial_dirname_creator: Any = None

    def __post_init__(self) -> None:
        check_mode(self.mode)
        optional(nonempty_text)("metric", self.metric)
        check_count("num_samples", self.num_samples, -1)
        if self.max_concurrent_trials is not None:
            check_count("max_concurrent_trials", self.max_concurrent_trials, 0)
        if self.time_budget_s is not None:
            seconds("time_budget_s", self.time_budget_s)
        optional(flag)("reuse_actors", self.reuse_actors)
        check_function("trial_name_creator", self.trial_name_creator, "a trial")
        check_function("trial_dirname_creator", self.trial_dirname_creator, "a trial")


@dataclass
class ResumeConfig:
    """What to do with each kind of trial when an experiment is restored."""

    class ResumeType(Enum):
        RESUME = "resume"
        RESTART = "restart"
        SKIP = "skip"

    finished: ResumeType = ResumeType.SKIP
    unfinished: ResumeType = ResumeType.RESUME
    errored: ResumeType = ResumeType.SKIP
