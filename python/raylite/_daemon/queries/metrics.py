"""Users' metrics, in two steps: each node sends the head its changes, then the head is read."""

from __future__ import annotations

from raylite._core.scheduler.records import Member
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.head.metric_totals import Totals
from raylite._daemon.member.head_client import HeadClient
from raylite._daemon.observe.metrics_buffers import MetricsBuffers
from raylite._protocol import messages, queries
from raylite._protocol.requests import Reply


class MetricQueries:
    def __init__(self, buffers: MetricsBuffers, head: HeadClient, totals: Totals | None) -> None:
        """Only the head has `totals`."""
        self._buffers = buffers
        self._head = head
        self._totals = totals

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(queries.SendMetrics, lambda _: self._send)
        dispatcher.on(queries.ReadMetrics, lambda _: self._totals.read() if self._totals else [])

    def _send(self, reply: Reply[bool]) -> None:
        """Reply once the head has handled this node's changes."""
        is_head = self._totals is not None
        self._buffers.send(lambda: self._head.ask(messages.Sync(), lambda _: reply(is_head)))
