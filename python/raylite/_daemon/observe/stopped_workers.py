"""Reports a worker that has work and has been stopped, by a signal or by a debugger."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from raylite._base.exits import BY_SIGNAL, describe_stop
from raylite._core.scheduler.records import Task, Worker
from raylite._core.scheduler.scheduler import Scheduler
from raylite._daemon.observe.explanations import describe_task
from raylite._daemon.observe.stalls import Stalls, has_timed_out

_REPORT_AFTER_S = 2.0
_LOOKS_PER_CHECK = 64


class StoppedWorkers:
    def __init__(
        self, scheduler: Scheduler, stalls: Stalls, kill: Callable[[Worker, str], None]
    ) -> None:
        self._workers = scheduler.local.workers
        self._stalls = stalls
        self._kill = kill
        self._first_tasks: dict[Worker, Task] = {}
        self._stopped_since: dict[Worker, float] = {}
        self._turn = 0

    def check(self, now: float) -> None:
        """Look at some of the workers whose first task is the same as at the last check."""
        before, self._first_tasks = self._first_tasks, {}
        for worker in self._workers:
            if worker.pid and not worker.is_leaving and (task := worker.sent.first()) is not None:
                self._first_tasks[worker] = task
        still = [worker for worker, task in self._first_tasks.items() if before.get(worker) is task]
        self._turn = self._turn + _LOOKS_PER_CHECK if self._turn < len(still) else 0
        chosen = (still[self._turn :] + still)[:_LOOKS_PER_CHECK]
        known, self._stopped_since = self._stopped_since, {}
        for worker in dict.fromkeys([*known, *chosen]):
            if worker in self._first_tasks and (stop := describe_stop(worker.pid)):
                since = self._stopped_since[worker] = known.get(worker, now)
                self._act(worker, stop, now - since)

    def _act(self, worker: Worker, stop: str, waited_s: float) -> None:
        text = (
            f"The worker with pid {worker.pid} is {stop}, so "
            f"{describe_task(self._first_tasks[worker])} cannot go on."
        )
        if stop == BY_SIGNAL:
            text += f" Resume it with `kill -CONT {worker.pid}`, or kill it."
            if has_timed_out(worker.job, waited_s):
                self._kill(
                    worker, f"was killed by raylite: it was {stop} until stall_timeout passed."
                )
        if waited_s >= _REPORT_AFTER_S or worker.is_leaving:
            self._stalls.report(("stopped", worker.number), worker.job, partial(str, text))
