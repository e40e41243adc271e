"""Keeps the time while a worker ends in good order. `raylite._worker.ending` is its side.

Exit handlers have a time limit. The threads that user code started have none while their job runs,
since the worker holds up no other work meanwhile. Whatever is cut short is reported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from raylite._daemon.observe.shortages import describe_worker

if TYPE_CHECKING:
    from raylite._core.node.loop import Timer
    from raylite._core.scheduler.records import Worker
    from raylite._daemon.node import Node

EXIT_GRACE_S = 30.0
_PATIENCE_S = 5.0  # Before a slow exit is reported, and for threads that something waits for.
_LINGERING = 16  # Workers that may stay past EXIT_GRACE_S. So endless threads cannot fill a node.
_THREAD_REMEDY = "End each in __ray_shutdown__, or give it daemon=True if it may be cut short."


class WorkerExit:
    def __init__(self, node: Node, worker: Worker) -> None:
        self._node = node
        self._worker = worker
        self._timer: Timer | None = None
        self._threads: list[str] = []
        self._has_reported_threads = False

    def enter(self, threads: list[str]) -> None:
        """The worker now waits for these threads or, with none, runs its exit handlers."""
        self._threads = threads
        if not threads:
            self._after(_PATIENCE_S, self._report_handlers)
        elif self._worker.pool.gpus and not self._node.is_stopping:
            self._after(_PATIENCE_S, self._linger)  # A GPU's memory is free only once it has gone.
        else:
            self._linger()

    def _linger(self) -> None:
        if self._node.scheduler.worker_lingers(self._worker) and not self._node.is_stopping:
            self._after(EXIT_GRACE_S, self._check_threads)
        else:
            self.hurry()

    def hurry(self) -> None:
        """Something waits for the worker to be gone."""
        if self._threads:
            self._after(_PATIENCE_S, self._abandon_threads)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _after(self, delay_s: float, callback: Callable[[], None]) -> None:
        self.close()
        self._timer = self._node.loop.later(delay_s, callback)

    def _report(self, text: str) -> None:
        worker = self._worker
        self._node.report(worker.job, f"The {describe_worker(worker)} (pid {worker.pid}) {text}")

    def _report_handlers(self) -> None:
        if self._node.is_stopping:  # A program or a command is waiting for that.
            self._report(f"is still running its exit handlers. It has {EXIT_GRACE_S:g} s in all.")
        self._after(EXIT_GRACE_S - _PATIENCE_S, self._cut_handlers_short)

    def _cut_handlers_short(self) -> None:
        self._report(
            f"was killed, since it had not exited {EXIT_GRACE_S:g} s after it was asked to. What "
            "it had yet to write is lost. Move slow work out of __ray_shutdown__, __del__ and "
            "atexit handlers, into a method that the program waits for."
        )
        self._node.workers.stop(self._worker, True)

    def _check_threads(self) -> None:
        node = self._node
        count = sum(bool(each.exit._threads) for each in node.workers.processes.values())
        if self._worker.job.driver is None or node.agent.me.is_draining or count > _LINGERING:
            self._abandon_threads()
            return
        if not self._has_reported_threads:
            self._has_reported_threads = True
            self._report(f"has ended, but stays for {self._describe_threads()}")
        self._after(_PATIENCE_S, self._check_threads)

    def _describe_threads(self) -> str:
        return f"its threads or processes {self._threads}. {_THREAD_REMEDY}"

    def _abandon_threads(self) -> None:
        self._report(f"exits without waiting for {self._describe_threads()}")
        self._node.outbox.notify(self._worker, "abandon_threads")
        self.enter([])
