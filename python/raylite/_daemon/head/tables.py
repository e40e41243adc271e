"""Three of the head's tables: the names of actors, the key-value store, and recent answers."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from raylite._core.scheduler.records import Member
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.head.index import Index
from raylite._daemon.head.journal import Journal
from raylite._protocol import messages, requests
from raylite._protocol.requests import FoundActor
from raylite._protocol.specs import ActorName

_REMEMBERED_ANSWERS = 1000


def owner_key(actor_id: bytes) -> int:
    return int.from_bytes(actor_id[:4], "little")


class Names:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._actors: dict[ActorName, tuple[bytes, bytes]] = {}  # The id and the interface.
        self.by_id: dict[bytes, ActorName] = {}
        self._by_owner: Index[int, bytes] = Index()
        for actor_id, (name, interface) in journal.rows("names", tuple[ActorName, bytes]).items():
            self._actors[name] = actor_id, interface
            self.by_id[actor_id] = name
            self._by_owner.add(owner_key(actor_id), actor_id)

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(
            messages.ClaimName,
            lambda _, actor_id, name, interface: self.claim(actor_id, name, interface),
        )
        dispatcher.on(messages.FindName, lambda _, name: self._actors.get(name))
        dispatcher.on(messages.ListNames, lambda _: list(self._actors))
        dispatcher.on(messages.ReleaseName, lambda _, actor_id: self.release(actor_id))

    def claim(self, actor_id: bytes, name: ActorName, interface: bytes) -> FoundActor:
        """Return None, or the id and interface of the actor that has the name already."""
        holder = self._actors.setdefault(name, (actor_id, interface))
        if holder[0] != actor_id:
            return holder
        self.by_id[actor_id] = name
        self._by_owner.add(owner_key(actor_id), actor_id)
        self._journal.set("names", actor_id, (name, interface))
        return None

    def release(self, actor_id: bytes) -> None:
        if actor_id in self.by_id:
            del self._actors[self.by_id.pop(actor_id)]
            self._by_owner.discard(owner_key(actor_id), actor_id)
            self._journal.delete("names", actor_id)

    def node_died(self, key: int) -> None:
        for actor_id in self._by_owner.find(key):
            self.release(actor_id)


class KeyValues:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._values: dict[tuple[bytes, bytes], bytes] = {
            decode_plain(key): value for key, value in journal.rows("kv", bytes).items()
        }
        self._sorted = sorted(self._values)  # So that the keys with one prefix are neighbours.

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(requests.KvPut, self._put)
        dispatcher.on(requests.KvGet, lambda _, namespace, key: self._values.get((namespace, key)))
        dispatcher.on(requests.KvDelete, self._delete)
        dispatcher.on(requests.KvList, self._list)

    def _put(self, _: Member, namespace: bytes, key: bytes, value: bytes, overwrite: bool) -> bool:
        existed = (namespace, key) in self._values
        if not existed:
            insort(self._sorted, (namespace, key))
        if overwrite or not existed:
            self._values[namespace, key] = value
            self._journal.set("kv", encode_plain((namespace, key)), value)
        return existed

    def _delete(self, node: Member, namespace: bytes, key: bytes, by_prefix: bool) -> int:
        keys = (
            self._list(node, namespace, key)
            if by_prefix
            else [key] * ((namespace, key) in self._values)
        )
        start = bisect_left(self._sorted, (namespace, key))
        del self._sorted[start : start + len(keys)]
        for each in keys:
            del self._values[namespace, each]
            self._journal.delete("kv", encode_plain((namespace, each)))
        return len(keys)

    def _list(self, _: Member, namespace: bytes, prefix: bytes) -> list[bytes]:
        keys = []
        for index in range(bisect_left(self._sorted, (namespace, prefix)), len(self._sorted)):
            where, key = self._sorted[index]
            if where != namespace or not key.startswith(prefix):
                break
            keys.append(key)
        return keys


class Answers:
    """The latest answers to requests that must not run twice.

    A head may store a change and die before it answers. The node then asks the next head.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        rows = journal.rows("answers", tuple[int, Any])  # A serial number, and an answer.
        self._rows = OrderedDict(sorted(rows.items(), key=lambda item: item[1][0]))
        self._serial = max((serial for serial, _ in rows.values()), default=0)

    def once(self, node: Member, number: int, request: Callable[[], Any]) -> Any:
        key = b"%d/%d" % (node.key, number)
        if key not in self._rows:
            self._serial += 1
            self._rows[key] = self._serial, request()
            self._journal.set("answers", key, self._rows[key])
            if len(self._rows) > _REMEMBERED_ANSWERS:
                self._journal.delete("answers", self._rows.popitem(last=False)[0])
        return self._rows[key][1]
