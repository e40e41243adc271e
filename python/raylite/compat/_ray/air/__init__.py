"""The names that Tune's settings and results once had."""

from raylite.tune import Checkpoint, CheckpointConfig, FailureConfig, Result, RunConfig

__all__ = ["Checkpoint", "CheckpointConfig", "FailureConfig", "Result", "RunConfig"]
