"""The nodes that are registered with the head, and how the head speaks to them.

The row of a dead node is deleted once its death is no longer recent. If that node was drained, its
row stays for as long as its objects do, but is given only to the nodes that ask for it.
"""

from __future__ import annotations

from functools import partial

from raylite._core.cluster.bus import MessageBus
from raylite._core.scheduler.records import Member
from raylite._daemon.head.journal import Journal
from raylite._daemon.member.recent_deaths import RecentDeaths, death_order
from raylite._protocol.messages import NodeChanged, NodeMessage
from raylite._protocol.specs import NodeFacts, NodeRow, View

# A dead node's row in journal 1 may lack `has_left`. Its writer began the reason with one of these
# if the node had left, and the row holds no other sign of that.
_LEFT_IN_JOURNAL_1 = "it was drained", "it was stopped, because "


def rows_by_key(table: dict[bytes, NodeRow]) -> dict[int, NodeRow]:
    """Return the journal's table of nodes by node key, with `has_left` in each dead node's row."""
    rows = {int(key): row for key, row in table.items()}
    for key, row in rows.items():
        if row["reason"] is not None and "has_left" not in row:
            rows[key] = {**row, "has_left": row["reason"].startswith(_LEFT_IN_JOURNAL_1)}
    return rows


class Roster:
    def __init__(self, bus: MessageBus, journal: Journal) -> None:
        self.rows = rows_by_key(journal.rows("nodes", NodeRow))  # Of recent deaths too.
        self.registered: dict[int, Member] = {}
        # By node key: how long the node has waited for its `Registered`.
        self.joining_s: dict[int, float] = {}
        self.views: dict[int, View] = {}
        self._bus = bus
        self._journal = journal
        self._recent = RecentDeaths()
        self._old_rows: dict[int, NodeRow] = {}  # Of the nodes that only their objects keep known.
        self._death_count = max((death_order(row)[0] for row in self.rows.values()), default=0)
        for key, row in sorted(self.rows.items(), key=lambda item: death_order(item[1])):
            if row.get("has_objects"):  # They were lost with the last head.
                self.rows[key] = {**row, "has_objects": False}
            if row["is_forgotten"]:
                self._age(key)

    def find(self, key: int) -> NodeRow | None:
        return self.rows.get(key) or self._old_rows.get(key)

    def facts(self, key: int) -> NodeFacts:
        facts = self.rows[key]["facts"]
        if facts is None:
            raise LookupError(f"the node {key:08x} has no facts")
        return facts

    def is_alive(self, key: int) -> bool:
        return key in self.rows and self.rows[key]["reason"] is None

    def is_dead(self, key: int) -> bool:
        return key in self.rows and self.rows[key]["reason"] is not None

    def write(self, key: int, row: NodeRow) -> None:
        self.rows[key] = row
        self._journal.set("nodes", b"%d" % key, row)
        self.announce(NodeChanged(key, row))

    def as_dead(self, key: int, reason: str, successor: int, has_left: bool) -> NodeRow:
        """Return the row that a living node gets at its death."""
        self._death_count += 1
        row: NodeRow = {**self.rows[key], "reason": reason, "successor": successor}
        return {**row, "has_left": has_left, "death_number": self._death_count}

    def forget(self, key: int, is_disposable: bool) -> None:
        """Every living node has fenced this one. No error will need a disposable node's row."""
        self.write(key, {**self.rows[key], "is_forgotten": True})
        if is_disposable:
            self._retire(key)
        else:
            self._age(key)

    def objects_freed(self, key: int) -> None:
        if key in self.rows:
            self.write(key, {**self.rows[key], "has_objects": False})
        else:
            self._journal.delete("nodes", b"%d" % key)
            self.announce(NodeChanged(key, {**self._old_rows.pop(key), "has_objects": False}))

    def _age(self, key: int) -> None:
        if (old := self._recent.add(key, self.rows[key]["facts"])) is not None:
            self._retire(old)

    def _retire(self, key: int) -> None:
        row = self.rows.pop(key)
        if row.get("has_objects"):
            self._old_rows[key] = row
        else:
            self._journal.delete("nodes", b"%d" % key)

    def send(self, key: int, message: NodeMessage) -> None:
        """Send a node a message, once all that has been written to the journal so far is stored."""
        if key in self.registered:
            self._journal.after_commit(partial(self._bus.send, self.registered[key], message))

    def announce(self, message: NodeMessage) -> None:
        # The head's own node comes last: once it has fenced a dead node, the bus drops all messages
        # to that node, including the news of its death.
        for key in sorted(self.registered, key=self._bus.me.key.__eq__):
            self.send(key, message)

    def announce_now(self, message: NodeMessage) -> None:
        """Announce news that no restart of the head can undo, without waiting for the journal.

        A node that is still joining gets the news in its `Registered`.
        """
        for key, node in self.registered.items():
            if key not in self.joining_s:
                self._bus.send(node, message)
