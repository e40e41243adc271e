"""The nodes that are registered with the head, and how the head speaks to them."""

from __future__ import annotations

from functools import partial

from raylite._core.cluster.bus import MessageBus
from raylite._core.scheduler.records import Member
from raylite._daemon.head.journal import Journal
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
        self.rows = rows_by_key(journal.rows("nodes", NodeRow))  # Dead nodes have rows too.
        self.registered: dict[int, Member] = {}
        # By node key: how long the node has waited for its `Registered`.
        self.joining_s: dict[int, float] = {}
        self.views: dict[int, View] = {}
        self._bus = bus
        self._journal = journal

    def facts(self, key: int) -> NodeFacts:
        facts = self.rows[key]["facts"]
        if facts is None:
            raise LookupError(f"the node {key:08x} has no facts")
        return facts

    def is_dead(self, key: int) -> bool:
        return key in self.rows and self.rows[key]["reason"] is not None

    def write(self, key: int, row: NodeRow) -> None:
        self.rows[key] = row
        self._journal.set("nodes", b"%d" % key, row)
        self.announce(NodeChanged(key, row))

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
