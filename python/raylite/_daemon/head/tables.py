"""Three of the head's tables: the names of actors, the key-value store, and recent answers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member
    from raylite._daemon.head.journal import Journal

Name = tuple[str, str]  # A namespace, and a name in it.

_REMEMBERED_ANSWERS = 1000


def owner_key(object_id: bytes) -> int:
    return int.from_bytes(object_id[:4], "little")


class Names:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._actors: dict[Name, tuple[bytes, bytes]] = {}  # The id and the interface.
        self.by_id: dict[bytes, Name] = {}
        for object_id, (name, interface) in journal.tables.get("names", {}).items():
            self._actors[name] = object_id, interface
            self.by_id[object_id] = name

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "claim_name": lambda _, *arguments: self.claim(*arguments),
            "find_name": lambda _, name: self._actors.get(name),
            "list_names": lambda _: list(self._actors),
            "release_name": lambda _, object_id: self.release(object_id),
        }

    def claim(self, object_id: bytes, name: Name, interface: bytes) -> tuple[bytes, bytes] | None:
        """Return None, or the id and interface of the actor that has the name already."""
        holder = self._actors.setdefault(name, (object_id, interface))
        if holder[0] != object_id:
            return holder
        self.by_id[object_id] = name
        self._journal.set("names", object_id, (name, interface))
        return None

    def release(self, object_id: bytes) -> None:
        if object_id in self.by_id:
            del self._actors[self.by_id.pop(object_id)]
            self._journal.delete("names", object_id)

    def node_died(self, key: int) -> None:
        for object_id in [each for each in self.by_id if owner_key(each) == key]:
            self.release(object_id)


class KeyValues:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._values: dict[tuple[bytes, bytes], bytes] = {
            decode_plain(key): value for key, value in journal.tables.get("kv", {}).items()
        }

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "kv_put": self._put,
            "kv_get": lambda _, space, key: self._values.get((space, key)),
            "kv_delete": self._delete,
            "kv_list": self._list,
        }

    def _put(self, _: Member, space: bytes, key: bytes, value: bytes, overwrite: bool) -> bool:
        existed = (space, key) in self._values
        if overwrite or not existed:
            self._values[space, key] = value
            self._journal.set("kv", encode_plain((space, key)), value)
        return existed

    def _delete(self, node: Member, space: bytes, key: bytes, by_prefix: bool) -> int:
        keys = self._list(node, space, key) if by_prefix else [key] * ((space, key) in self._values)
        for each in keys:
            del self._values[space, each]
            self._journal.delete("kv", encode_plain((space, each)))
        return len(keys)

    def _list(self, _: Member, space: bytes, prefix: bytes) -> list[bytes]:
        return [key for where, key in self._values if where == space and key.startswith(prefix)]


class Answers:
    """The latest answers to requests that must not run twice.

    A head may store a change and die before it answers. The node then asks the next head.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        rows = journal.tables.get("answers", {})  # Each is a serial number and an answer.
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
