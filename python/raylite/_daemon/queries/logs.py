"""Reads logs for the state API and for submitted jobs, off the daemon's loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from raylite._base import log_reader
from raylite._base.limits import describe_failure
from raylite._base.log_reader import Place
from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Member
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.log import Log
from raylite._daemon.observe.explanations import title_of
from raylite._daemon.threads import Threads
from raylite._daemon.workers.log_retention import LogRetention
from raylite._protocol import queries
from raylite._protocol.queries import LogAnswer
from raylite._protocol.requests import Later, Reply

_JobLog = tuple[bytes, Place | None, str | None]


class LogQueries:
    def __init__(
        self, cluster: Cluster, log: Log, retention: LogRetention, threads: Threads, folder: str
    ) -> None:
        self._workers = cluster.scheduler.local.workers
        self._me = cluster.bus.me
        self._log = log
        self._retention = retention
        self._threads = threads
        self._folder = folder

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        on, look = dispatcher.on, self._look
        on(queries.ListLogs, lambda _: look(log_reader.list_files))
        on(queries.LocateLog, lambda _, name, line_count: look(log_reader.locate, name, line_count))
        on(queries.ReadLog, lambda _, name, place: look(log_reader.read, name, place))
        on(queries.ReadJobLog, self._read_job_log)

    def _look(self, action: Callable[..., Any], *arguments: Any) -> Later[LogAnswer]:
        """Run a function of `log_reader` on the log's thread. A first argument names a log."""
        writers = {
            stem: (worker.pid, title_of(worker))
            for worker in self._workers
            for stem in [f"worker-{worker.number}"]
            if not arguments or arguments[0].startswith(f"{stem}.")
        }

        def job() -> tuple[Any, str | None]:
            removal = self._retention.describe_removal(arguments[0]) if arguments else None
            return None if removal else action(self._folder, *arguments), removal

        def done(reply: Reply[LogAnswer], outcome: Any, error: Exception | None) -> None:
            if error is not None:
                outcome = None, describe_failure(f"read the logs of the {self._me}", error)
            reply((outcome[0], outcome[1], writers))

        return lambda reply: self._log.after_writes(job, partial(done, reply))

    def _read_job_log(
        self, _: Member, folder: str, name: str, place: Place | None
    ) -> Later[_JobLog]:
        def done(reply: Reply[_JobLog], result: Any, error: Exception | None) -> None:
            if error is None:
                reply((result[0], result[1], None))
            else:
                reply((b"", None, describe_failure(f"read {name} on the {self._me}", error)))

        job = partial(log_reader.read, folder, name, place)
        return lambda reply: self._threads.run(job, partial(done, reply))
