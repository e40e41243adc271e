"""The count and size of this node's objects, by what made them and their task's state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raylite._daemon.observe.queries import _shared
from raylite._daemon.observe.queries.objects import (
    is_users,
    location_of,
    maker_of,
    size_of,
    status_of,
)

if TYPE_CHECKING:
    from raylite._daemon.node import Node


def answer(node: Node) -> Any:
    return _shared.in_slices(node, _add_up(node))


def _add_up(node: Node) -> _shared.Steps:
    totals: dict[tuple[str, str], list[int]] = {}
    for page in _shared.record_pages(node):
        for record in page:
            if is_users(record) and location_of(record) != "elsewhere":
                total = totals.setdefault((maker_of(record), status_of(record)), [0, 0])
                total[0] += 1
                total[1] += size_of(record)
        yield
    return totals
