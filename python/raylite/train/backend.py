"""How a library connects a run's workers before they train."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from raylite.train._worker_group import WorkerGroup

__all__ = ["Backend", "BackendConfig"]


class Backend:
    """Its methods run in the caller of `fit`, each time that the workers start or finish.

    A worker group has `execute(function, *args)`, `execute_single(rank, function, *args)`, their
    `_async` forms, and a length.
    """

    share_cuda_visible_devices = False  # Whether a worker sees the GPUs of its node's other ranks.

    def on_start(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        pass

    def on_training_start(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        pass

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        """Called once every rank has returned. After a failure the workers are killed instead."""


class BackendConfig:
    """The settings of a `Backend`."""

    _imports: tuple[str, ...] = ()  # Modules that every worker will import, for its fork server.

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend

    @property
    def train_func_context(self) -> Callable[[], AbstractContextManager[Any]]:
        """Each worker runs the training function inside what this returns."""
        return nullcontext
