"""The scheduler for BOHB."""

from raylite.tune.schedulers.hyperband import HyperBandScheduler

__all__ = ["HyperBandForBOHB"]

# BOHB needs no variant: HyperBand makes trials one at a time, and the searcher sees every result.
HyperBandForBOHB = HyperBandScheduler
