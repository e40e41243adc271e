"""Which dead nodes are still remembered, for error messages and the list of nodes.

The head and every other node each keep such a record. A node enters it only once it is forgotten,
that is, once every living node has fenced it.
"""

from __future__ import annotations

from collections import OrderedDict

from raylite._protocol.specs import NodeFacts, NodeRow

_REMEMBERED_NODES = 500
# Programs on machines with no node come and go all day, and must not displace the deaths of nodes.
_REMEMBERED_DRIVERS = 100


def death_order(row: NodeRow) -> tuple[int, float]:
    """A key that sorts the earliest death first. Rows in journal 1 may have no number."""
    return row.get("death_number", 0), row["facts"]["started_at"] if row["facts"] else 0.0


class RecentDeaths:
    def __init__(self) -> None:
        self._nodes: OrderedDict[int, None] = OrderedDict()
        self._drivers: OrderedDict[int, None] = OrderedDict()  # Also keys that name no known node.

    def __contains__(self, key: int) -> bool:
        return key in self._nodes or key in self._drivers

    def add(self, key: int, facts: NodeFacts | None) -> int | None:
        """Return the key of the death that is no longer recent because of this one, if any."""
        if key in self:
            return None
        is_node = facts is not None and facts["role"] != "driver"
        keys = self._nodes if is_node else self._drivers
        keys[key] = None
        is_full = len(keys) > (_REMEMBERED_NODES if is_node else _REMEMBERED_DRIVERS)
        return keys.popitem(last=False)[0] if is_full else None
