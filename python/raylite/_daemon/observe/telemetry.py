"""What a node keeps for onlookers. Each part is imported and made when it is first needed.

Users' metrics and Tune's summaries end up in the head's memory, so they outlive their process and
their node. They are not journalled.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Process
    from raylite._daemon.node import Node
    from raylite._daemon.observe.dashboard_process import DashboardProcess
    from raylite._daemon.observe.metric_totals import Totals
    from raylite._daemon.observe.metrics_buffers import MetricsBuffers


class Telemetry:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.dashboard_url = ""
        node.agent.bus.handlers.update(
            metrics=lambda *message: self.totals.add(*message),
        )

    @cached_property
    def dashboard(self) -> DashboardProcess:
        from raylite._daemon.observe.dashboard_process import DashboardProcess

        return DashboardProcess(self._node)

    @cached_property
    def buffers(self) -> MetricsBuffers:
        from raylite._daemon.observe.metrics_buffers import MetricsBuffers

        return MetricsBuffers(self._node)

    @cached_property
    def totals(self) -> Totals:
        from raylite._daemon.observe.metric_totals import Totals

        return Totals(lambda text: self._node.report(None, text))

    def tell_head(self, *message: Any) -> bool:
        """Return False if there is no head now."""
        agent = self._node.agent
        if not agent.is_registered or agent.head is None or not agent.head.is_alive:
            return False
        agent.bus.send(agent.head, message)
        return True

    def process_gone(self, process: Process) -> None:
        if "buffers" in vars(self):
            self.buffers.close(process)
        if "dashboard" in vars(self) and self.dashboard.owner is process:
            self.dashboard.stop()

    def hand_over(self) -> None:
        """The node is about to leave the cluster."""
        if "buffers" in vars(self):
            self.buffers.send_at_once()
        if "dashboard" in vars(self):
            self.dashboard.stop()

    def close(self) -> None:
        if "dashboard" in vars(self):
            self.dashboard.close()
