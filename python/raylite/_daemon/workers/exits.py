"""Enforces the time limits of a worker's orderly exit. `raylite._worker.ending` does the exit.

Exit handlers have a time limit. The threads that user code started have no limit while their job
runs, since the worker holds up no other work meanwhile. Whatever is cut short is reported.
"""

from __future__ import annotations

from collections.abc import Callable

from raylite._core.cluster.cluster import Cluster
from raylite._core.node.loop import Loop, Timer
from raylite._core.node.outbox import Outbox
from raylite._core.scheduler.records import Worker
from raylite._daemon.lifetime import Lifetime
from raylite._daemon.observe.reports import Reports
from raylite._daemon.observe.shortages import describe_worker

EXIT_GRACE_S = 30.0
# The wait before a slow exit is reported, and the limit for threads that delay something else.
_PATIENCE_S = 5.0
# How many workers may stay past EXIT_GRACE_S, so that endless threads cannot fill a node.
_LINGERING = 16
_THREAD_REMEDY = "End each in __ray_shutdown__, or give it daemon=True if it may be cut short."


class WorkerExits:
    """What the exits of a node's workers share."""

    def __init__(
        self, loop: Loop, cluster: Cluster, outbox: Outbox, reports: Reports, lifetime: Lifetime
    ) -> None:
        self.loop = loop
        self.scheduler = cluster.scheduler
        self.me = cluster.bus.me
        self.outbox = outbox
        self.reports = reports
        self.lifetime = lifetime
        self.lingering: set[Worker] = set()  # The workers that wait for threads of their own.


class WorkerExit:
    def __init__(self, exits: WorkerExits, worker: Worker, kill: Callable[[], None]) -> None:
        self._exits = exits
        self._worker = worker
        self._kill = kill
        self._timer: Timer | None = None
        self._threads: list[str] = []
        self._has_reported_threads = False

    def enter(self, threads: list[str]) -> None:
        """The worker now waits for these threads or, with none, runs its exit handlers."""
        self._threads = threads
        (self._exits.lingering.add if threads else self._exits.lingering.discard)(self._worker)
        if not threads:
            self._after(_PATIENCE_S, self._report_handlers)
        elif self._worker.pool.gpus and not self._exits.lifetime.is_stopping:
            # A GPU's memory is free only once the worker has exited, so the worker keeps the GPU
            # for a while.
            self._after(_PATIENCE_S, self._linger)
        else:
            self._linger()

    def _linger(self) -> None:
        if (
            self._exits.scheduler.worker_lingers(self._worker)
            and not self._exits.lifetime.is_stopping
        ):
            self._after(EXIT_GRACE_S, self._check_threads)
        else:
            self.hurry()

    def hurry(self) -> None:
        """Give the worker's threads a short time limit, since something waits for its exit."""
        if self._threads:
            self._after(_PATIENCE_S, self._abandon_threads)

    def close(self) -> None:
        self._exits.lingering.discard(self._worker)
        self._cancel_timer()
        # `kill` refers to the worker's process, and that cycle would keep its rings mapped.
        self._kill = lambda: None

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _after(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self._exits.loop.later(delay_s, callback)

    def _report(self, text: str) -> None:
        worker = self._worker
        self._exits.reports.problem(
            worker.job, f"The {describe_worker(worker)} (pid {worker.pid}) {text}"
        )

    def _report_handlers(self) -> None:
        # A program or a command is waiting for the node to stop.
        if self._exits.lifetime.is_stopping:
            self._report(f"is still running its exit handlers. It has {EXIT_GRACE_S:g} s in all.")
        self._after(EXIT_GRACE_S - _PATIENCE_S, self._cut_handlers_short)

    def _cut_handlers_short(self) -> None:
        self._report(
            f"was killed, since it had not exited {EXIT_GRACE_S:g} s after it was asked to. What "
            "it had yet to write is lost. Move slow work out of __ray_shutdown__, __del__ and "
            "atexit handlers, into a method that the program waits for."
        )
        self._kill()

    def _check_threads(self) -> None:
        is_crowded = len(self._exits.lingering) > _LINGERING
        if self._worker.job.driver is None or self._exits.me.is_draining or is_crowded:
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
        self._exits.outbox.notify(self._worker, "abandon_threads")
        self.enter([])
