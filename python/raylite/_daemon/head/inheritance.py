"""Notices when the head's node has freed the last object of a drained node.

Until then, the drained node's row is what leads a reader from an object's id to its owner node.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable

from raylite._core.scheduler.objects import ObjectTable
from raylite._core.scheduler.records import Member
from raylite._daemon.head.tables import owner_key

_CHECKS_PER_TICK = 1000


class Inheritance:
    def __init__(self, objects: ObjectTable, on_freed: Callable[[int], None]) -> None:
        """`on_freed` gets the key of a node that has no objects any more."""
        self._objects = objects
        self._on_freed = on_freed
        self._ids: deque[bytes] = deque()  # They are looked up in turn, a few at each tick.
        self._counts: Counter[int] = Counter()  # Of those ids, by node key.

    def add(self, drained: Member) -> bool:
        """Return whether the node leaves objects. It references each until it is forgotten."""
        ids = [each for each in drained.referenced_ids() if owner_key(each) == drained.key]
        if ids:
            self._ids += ids
            self._counts[drained.key] += len(ids)
        return bool(ids)

    def tick(self) -> None:
        for _ in range(min(len(self._ids), _CHECKS_PER_TICK)):
            object_id = self._ids.popleft()
            if self._objects.lookup(object_id) is not None:
                self._ids.append(object_id)
                continue
            key = owner_key(object_id)
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]
                self._on_freed(key)
