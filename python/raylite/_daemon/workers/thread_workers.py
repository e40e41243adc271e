"""In local mode, a worker is a thread of its driver. So the daemon must send it no signal."""

from __future__ import annotations

from functools import partial

from raylite._base.limits import process_limit_reached
from raylite._daemon.workers.process import WorkerProcess

_NAME = "The worker, a thread of the driver in local mode,"


class WorkerThread(WorkerProcess):
    def launch(self) -> None:
        driver = self.worker.pool.job.driver
        assert self.link is not None and self._their_socket is not None
        if driver is None or driver not in self._services.links.by_process:
            self.refuse("Its driver has gone.")
            return
        self.worker.thread_of = driver
        self.link.on_hangup = partial(self.exited, None)
        self.link.welcome()
        with self._their_socket:
            self._services.links.by_process[driver].hand_over(self._their_socket)

    def stop(self, at_once: bool) -> None:
        if at_once:
            self.was_killed = True
            self._loop.later(0, partial(self.exited, None))
        else:
            super().stop(False)

    def exited(self, code: int | None) -> None:
        assert self.link is not None
        self.link.close()  # This handles the worker's last frames, so its last results count.
        if self.was_killed:
            report = (
                f"{_NAME} was stopped, because of kill(), cancel(), a timeout or its job's end."
            )
        elif self.worker.has_started:
            report = f"{_NAME} ended. Something in it called exit(); raise an exception instead."
        else:
            limit = process_limit_reached() or "The driver may be out of file descriptors."
            report = f"{_NAME} could not be started. {limit}"
        self._end(report, False)
