"""Hooks that run in the caller of a trainer's `fit`. Tune has one too."""

from __future__ import annotations

from typing import Any

from raylite._training.checkpoint import Checkpoint


class UserCallback:
    """Give instances to `RunConfig(callbacks=...)`. An exception in a hook ends the run.

    `run_context` has the run's settings, such as `run_config` and `train_loop_config`.
    """

    def after_report(
        self,
        run_context: Any,
        metrics: list[dict[str, Any]],
        checkpoint: Checkpoint | None,
    ) -> None:
        """Called with each rank's metrics, and the checkpoint as it is stored."""

    def after_exception(
        self, run_context: Any, worker_exceptions: dict[int, BaseException]
    ) -> None:
        """Called for each failure of the workers, also if the run then goes on."""
