"""The jobs of this node's drivers, and on the head those of all nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raylite._node.daemon import Node
    from raylite._query import Row


def answer(node: Node) -> list[Row]:
    return list(node.chronicle.jobs.values())
