"""This node's drivers and workers, and the latest workers that have ended."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raylite._daemon.node import Node
    from raylite._protocol.query import Row


def answer(node: Node) -> list[Row]:
    drivers = node.drivers.programs()
    workers = [each for each in node.scheduler.local.workers if each.pid]
    living = map(node.history.process_row, (*drivers, *workers))
    return [*living, *reversed(node.history.ended_processes)]
