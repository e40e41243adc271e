"""This node's drivers and workers, and the latest workers that have ended."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raylite._node.daemon import Node
    from raylite._query import Row


def answer(node: Node) -> list[Row]:
    drivers = node.drivers.programs()
    workers = [each for each in node.scheduler.placer.workers if each.pid]
    living = map(node.chronicle.process_row, (*drivers, *workers))
    return [*living, *reversed(node.chronicle.ended_processes)]
