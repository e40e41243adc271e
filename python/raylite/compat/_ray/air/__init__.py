"""The names that the settings and results of Tune and Train once had."""

from raylite.train import ScalingConfig
from raylite.tune import Checkpoint, CheckpointConfig, FailureConfig, Result, RunConfig

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "Result",
    "RunConfig",
    "ScalingConfig",
]
