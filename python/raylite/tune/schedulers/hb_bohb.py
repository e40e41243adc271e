"""The scheduler for BOHB."""

from raylite.tune.schedulers.hyperband import HyperBandScheduler

__all__ = ["HyperBandForBOHB"]

# It needs nothing more: it already makes trials one at a time, and the searcher sees every result.
HyperBandForBOHB = HyperBandScheduler
