"""Trial schedulers: which trials go on, pause or stop."""

from __future__ import annotations

from typing import Any

from raylite._base.validators import suggest
from raylite.tune.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from raylite.tune.schedulers.hb_bohb import HyperBandForBOHB
from raylite.tune.schedulers.hyperband import HyperBandScheduler
from raylite.tune.schedulers.median_stopping_rule import MedianStoppingRule
from raylite.tune.schedulers.pb2 import PB2
from raylite.tune.schedulers.pbt import PopulationBasedTraining
from raylite.tune.schedulers.resource_changing_scheduler import ResourceChangingScheduler
from raylite.tune.schedulers.trial_scheduler import FIFOScheduler, TrialScheduler
from raylite.tune.utils import _construct

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "HyperBandForBOHB",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
    "ResourceChangingScheduler",
    "TrialScheduler",
    "create_scheduler",
]

_BY_NAME = {
    "asha": ASHAScheduler,
    "async_hyperband": ASHAScheduler,
    "asynchyperband": ASHAScheduler,
    "fifo": FIFOScheduler,
    "hb_bohb": HyperBandForBOHB,
    "hyperband": HyperBandScheduler,
    "median_stopping_rule": MedianStoppingRule,
    "medianstopping": MedianStoppingRule,
    "pb2": PB2,
    "pbt": PopulationBasedTraining,
}


def create_scheduler(scheduler: str, **kwargs: Any) -> TrialScheduler:
    """Make a scheduler by name. Arguments that it does not take are left out."""
    if scheduler.lower() not in _BY_NAME:
        raise ValueError(f"No scheduler is named {scheduler!r}. {suggest(scheduler, _BY_NAME)}")
    made: TrialScheduler = _construct(_BY_NAME[scheduler.lower()], kwargs)
    return made
