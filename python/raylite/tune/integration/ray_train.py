"""Reports from a trainer that a trial runs."""

from __future__ import annotations

from typing import Any

from raylite._training.callback import UserCallback
from raylite._training.checkpoint import Checkpoint
from raylite.tune import _session

__all__ = ["CHECKPOINT_PATH_KEY", "TuneReportCallback"]

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(UserCallback):
    """Reports rank 0's metrics to Tune. A checkpoint stays in the run's folder, and is named."""

    def __init__(self) -> None:
        if _session.current is None:
            raise RuntimeError("Make a TuneReportCallback in a trial, where the trainer is made.")

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        named = {} if checkpoint is None else {CHECKPOINT_PATH_KEY: checkpoint.path}
        _session.report({**metrics[0], **named})
