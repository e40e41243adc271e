"""Takes the nodes that died long ago out of the message bus's table of members.

If such a node's key turns up again, in an old ref say, the bus asks the head as for any new key.
"""

from __future__ import annotations

from raylite._core.cluster.bus import MessageBus
from raylite._core.scheduler.records import Member
from raylite._daemon.member.recent_deaths import RecentDeaths
from raylite._protocol.specs import NodeRow


class PastMembers:
    def __init__(self, bus: MessageBus) -> None:
        self._members = bus.members
        self._recent = RecentDeaths()
        # By successor: the keys of the drained nodes whose objects it still has. Those members stay
        # however old they are, since this node releases its references by way of them.
        self._inherited: dict[Member, set[int]] = {}

    def __contains__(self, member: Member) -> bool:
        return member.key in self._recent or member.key in self._keys_beside(member)

    def note(self, member: Member, row: NodeRow) -> None:
        """Take the latest row of a node that is forgotten."""
        key, successor = member.key, member.successor
        if row.get("has_objects") and successor is not None and successor.is_alive:
            self._inherited.setdefault(successor, set()).add(key)
        elif key in self._keys_beside(member):
            self._keys_beside(member).remove(key)
            self._drop_if_old(member)
            return
        if (old := self._recent.add(key, row["facts"])) is not None:
            self._drop_if_old(self._members[old])

    def member_died(self, member: Member) -> None:
        for key in self._inherited.pop(member, ()):
            self._drop_if_old(self._members[key])

    def _keys_beside(self, member: Member) -> set[int]:
        """Return the drained nodes whose objects this member's successor has."""
        return self._inherited.get(member.successor, set()) if member.successor else set()

    def _drop_if_old(self, member: Member) -> None:
        if member not in self:
            del self._members[member.key]
