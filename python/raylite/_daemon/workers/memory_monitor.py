"""Kills a worker, and says why, before the kernel would kill something at random."""

from __future__ import annotations

import os
import time

from raylite._base.memory import (
    MemoryGauge,
    Usage,
    format_bytes,
    largest_processes,
    private_bytes,
)
from raylite._base.sessions import Session
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Worker
from raylite._core.scheduler.scheduler import Scheduler
from raylite._core.store.store import Store
from raylite._daemon.member.jobs import Jobs
from raylite._daemon.observe.reports import Reports
from raylite._daemon.observe.shortages import describe_worker
from raylite._daemon.pacing import until_beat
from raylite._daemon.threads import Threads
from raylite._protocol.daemon_exit import record_oom_kills

_FASTEST_GROWTH_BYTES_PER_S = 4 << 30
_SHORTEST_PAUSE_S, _IDLE_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.25, 1.0
_LONGEST_TRUST_S = 5.0  # How long an idle node with memory to spare goes without measuring.
_CLAIM_S = 2.0  # How long after an OOM kill a worker's death may be blamed on that kill.
_TRIM_S = 2.0  # How long a kill may wait for the store's free pages to be given back.
_LISTED_USERS = 8
# Killing a worker that uses less than this share of the largest user's memory would not help.
_WORTH_KILLING = 0.1
_REMEDY = (
    "Use less memory in each task, run fewer at once (raise their num_cpus, or give them "
    "memory=...), lower object_store_memory so that objects spill sooner, or raise the limit."
)


class MemoryMonitor:
    def __init__(
        self,
        loop: Loop,
        threads: Threads,
        session: Session,
        scheduler: Scheduler,
        store: Store,
        jobs: Jobs,
        reports: Reports,
        gauge: MemoryGauge,
        threshold: float,
    ) -> None:
        self._loop = loop
        self._threads = threads
        self._session = session
        self._scheduler = scheduler
        self._store = store
        self._jobs = jobs
        self._reports = reports
        self.gauge = gauge
        self.threshold = threshold
        self.kill_reports: dict[Worker, str] = {}  # Why this monitor has killed each worker.
        self._victim: Worker | None = None
        self._trim_until: float | None = None  # None while memory is not short.
        self._safe_until = 0.0  # An idle node may skip the checks before this time.
        self._has_warned = False
        self._kernel_kills = gauge.oom_kills()
        self._unclaimed_kills: list[float] = []
        self.record_kernel_kills()
        loop.later(_IDLE_PAUSE_S, self._check)

    def record_kernel_kills(self) -> None:
        """Record the OOM kills that the daemon has survived, lest they be blamed for its end."""
        self._threads.run(lambda: record_oom_kills(self._session, self.gauge, self._kernel_kills))

    def claim_kernel_kill(self, worker: Worker) -> str | None:
        """For a worker that got SIGKILL: if the kernel has just killed for memory, say so."""
        self._count_kernel_kills()
        if not self._unclaimed_kills:
            return None
        self._unclaimed_kills.pop()
        usage = self.gauge.usage()
        return (
            f"was killed by the kernel's OOM killer: {usage.source} ran out of its "
            f"{format_bytes(usage.limit_bytes)} of memory.\n{self.largest_users(usage, 'other ')}"
        )

    def _count_kernel_kills(self) -> None:
        now, count = time.monotonic(), self.gauge.oom_kills()
        self._unclaimed_kills = [at for at in self._unclaimed_kills if now - at < _CLAIM_S]
        self._unclaimed_kills += [now] * (count - self._kernel_kills)
        if count > self._kernel_kills:
            self._kernel_kills = count
            self.record_kernel_kills()

    def _check(self) -> None:
        pause_s = _LONGEST_PAUSE_S
        try:
            self._count_kernel_kills()
            is_busy = self._scheduler.tasks.open_count > 0
            if self.threshold < 1 and (is_busy or time.monotonic() >= self._safe_until):
                safe_s = self._measure() / _FASTEST_GROWTH_BYTES_PER_S
                self._safe_until = time.monotonic() + min(safe_s, _LONGEST_TRUST_S) - pause_s
                shortest = _SHORTEST_PAUSE_S if is_busy else _IDLE_PAUSE_S
                pause_s = min(max(safe_s, shortest), pause_s)
        except OSError:
            pass  # With no descriptor to spare, try again later.
        delay_s = until_beat(pause_s) if pause_s == _LONGEST_PAUSE_S else pause_s
        self._loop.later(delay_s, self._check)

    def _measure(self) -> float:
        """Return the bytes left below the threshold, and act if there are none."""
        usage = self.gauge.usage(self.threshold)
        headroom = usage.limit_bytes * self.threshold - usage.used_bytes
        if headroom < 0:
            self._relieve(usage)
        else:
            self._trim_until = None
        return headroom

    def _relieve(self, usage: Usage) -> None:
        if self._victim is not None and self._victim.is_alive:
            return
        self._trim_until = self._trim_until or time.monotonic() + _TRIM_S
        if self._store.trim() and time.monotonic() < self._trim_until:
            return
        victim = self._victim = self._choose_victim(usage)
        state = (
            f"{usage.source} was using {format_bytes(usage.used_bytes)} of its "
            f"{format_bytes(usage.limit_bytes)} of memory, over the threshold of "
            f"{self.threshold:.0%} (RAYLITE_MEMORY_USAGE_THRESHOLD)"
        )
        if victim is None:
            if not self._has_warned:
                self._has_warned = True
                text = f"Memory is short, and ending a worker would not help: {state}."
                self._reports.problem(None, f"{text}\n{self.largest_users(usage)}", "memory")
            return
        report = f"was killed by raylite's memory monitor: {state}.\n{self.largest_users(usage)}"
        self.kill_reports[victim] = report
        if not self._has_warned:
            self._has_warned = True
            self._reports.report(victim.job, f"The {describe_worker(victim)} {report}")
        self._scheduler.end_worker(victim, True)

    def _choose_victim(self, usage: Usage) -> Worker | None:
        """Among the large workers, prefer idle ones, then those whose work can be redone."""
        sizes = {
            worker: private_bytes(worker.pid)
            for worker in self._scheduler.local.workers
            if worker.has_started and not worker.is_leaving
        }
        largest = max((size for _, size, _ in largest_processes(1, cgroup=usage.folder)), default=0)
        worth = [worker for worker, size in sizes.items() if size >= largest * _WORTH_KILLING]
        if not worth:
            return None
        least_loss = min(map(_loss, worth))
        group = [worker for worker in worth if _loss(worker) == least_loss]
        # Kill the newest of the larger workers, so that the oldest task gets to finish.
        threshold = max(sizes[worker] for worker in group) // 2
        return max((worker for worker in group if sizes[worker] >= threshold), key=_age_rank)

    def largest_users(self, usage: Usage, other: str = "") -> str:
        names = {worker.pid: describe_worker(worker) for worker in self._scheduler.local.workers}
        names |= {driver.pid: "driver" for driver in self._jobs.drivers}
        names[os.getpid()] = "raylite daemon"
        lines = [
            f"  {format_bytes(size):>10}  pid {pid}  {names.get(pid, command)}"
            for pid, size, command in largest_processes(_LISTED_USERS, cgroup=usage.folder)
        ]
        store = f"  {format_bytes(self._store.used_bytes):>10}  the object store"
        return "\n".join([f"The largest {other}users of memory:", *lines, store, _REMEDY])


def _loss(worker: Worker) -> int:
    task, actor = worker.sent.first(), worker.actor
    if actor is not None:
        return 2 if actor.restart_count != actor.max_restarts else 4
    if task is None:
        return 3 if worker.actors else 0
    return 1 if task.retries_used != task.definition.max_retries else 3


def _age_rank(worker: Worker) -> int:
    task = worker.sent.first()
    return worker.number if task is None or worker.actor is not None else task.sequence
