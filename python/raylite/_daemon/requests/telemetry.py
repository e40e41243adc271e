"""Requests through which clients record spans and metrics."""

from __future__ import annotations

from raylite._core.scheduler.records import Process, Worker
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.observe.event_history import EventHistory
from raylite._daemon.observe.metrics_buffers import MetricsBuffers
from raylite._daemon.workers.links import Links
from raylite._protocol import requests


class TelemetryRequests:
    def __init__(self, links: Links, history: EventHistory, metrics: MetricsBuffers) -> None:
        self._links = links
        self._history = history
        self._metrics = metrics

    def serve(self, dispatcher: Dispatcher[Process]) -> None:
        dispatcher.on(requests.RecordSpan, self._record_span)
        dispatcher.on(requests.OpenMetrics, self._open_metrics)
        dispatcher.on(requests.AddSeries, self._metrics.add_series)

    def _record_span(
        self,
        process: Process,
        name: str,
        task_id: bytes | None,
        started_ns: int,
        ended_ns: int,
        extra: dict[str, str],
    ) -> None:
        who = process.number, process.pid, not isinstance(process, Worker)
        self._history.spans.append((*who, name, task_id, started_ns, ended_ns, extra))

    def _open_metrics(self, process: Process) -> bool:
        if (fd := self._links.by_process[process].take_metrics_buffer()) is not None:
            self._metrics.open(process, fd)
        return fd is not None
