"""What `fit` raises."""

from __future__ import annotations

from typing import Any

__all__ = ["TrainingFailedError", "WorkerGroupError"]


class TrainingFailedError(RuntimeError):
    """A run has ended without finishing. Its checkpoints are kept."""


class WorkerGroupError(TrainingFailedError):
    """`worker_failures` has the error of each rank that caused the failure."""

    def __init__(self, error_message: str, worker_failures: dict[int, BaseException]) -> None:
        super().__init__(error_message)
        self.worker_failures = worker_failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.worker_failures)
