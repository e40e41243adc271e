"""Users' metrics, in two steps: every node sends the head its news, and then the head is read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylite._daemon.node import Node


def answer(node: Node, step: str) -> Any:
    if step == "read":
        return node.telemetry.totals.read()

    def send(reply: Callable[[bool], None]) -> None:
        """Answer whether this is the head, once the head has handled the news."""
        is_head = node.head is not None
        node.telemetry.buffers.send(lambda: node.agent.ask_head(lambda _: reply(is_head), "sync"))

    return send
