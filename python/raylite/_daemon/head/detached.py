"""Detached actors. The head supervises them, and journals what it takes to construct each.

After a restart, the head waits until every node that was alive has claimed the actors that it
hosts, or has died. Only the unclaimed ones are constructed again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._core.cluster.cluster import HEAD_KEY
from raylite._core.scheduler.records import Actor, ActorState, Process
from raylite._daemon.head.tables import Name, owner_key

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member
    from raylite._daemon.head.head import Head


class DetachedActors:
    def __init__(self, head: Head, unsettled: set[int]) -> None:
        self._head = head
        self._agent = head.agent
        self._scheduler = head.agent.scheduler
        self._unsettled = unsettled
        self._rows: dict[bytes, dict[str, Any]] = {}
        self._actors: dict[bytes, tuple[Actor, Process]] = {}  # With what holds its definition.
        self._unclaimed: list[bytes] = []
        self._agent.on_actor_change = self._changed
        states = head.journal.tables.get("actor_states", {})
        for object_id, row in head.journal.tables.get("actors", {}).items():
            _check_stored(object_id, row)
            if "recipe" not in row:  # Its creator has yet to send the constructor's arguments.
                self._supervise(self._agent.bus.member(row["creator"]), object_id, row)
                continue
            row["state"] = states.get(object_id, (0, False))
            group = (row["recipe"]["constraint"] or (None,))[0]
            if group is not None and group[0] not in head.journal.tables.get("groups", {}):
                self._agent.bundles.removed.add(group[0])  # Or the actor would wait for it.
            actor = self._supervise(self._agent.me, object_id, row)
            self._agent.cluster.supervision.construct(actor, row["recipe"], row["state"][0])
            self._unclaimed.append(object_id)
        for object_id in list(head.names.by_id):
            if owner_key(object_id) == HEAD_KEY and object_id not in self._rows:
                head.names.release(object_id)

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "declare_detached": self._declare,
            "construct": self._construct,
            "claims_made": lambda node: self.node_settled(node.key),
        }

    def job_ids(self) -> set[str]:
        return {row["job"]["job_id"] for row in self._rows.values()}

    def create(
        self,
        object_id: bytes,
        description: dict[str, Any],
        job: dict[str, Any],
        recipe: dict[str, Any],
    ) -> None:
        """Make an actor of the head's own, which has no name and takes no calls."""
        self._declare(self._agent.me, object_id, None, b"", description, job)
        self._construct(self._agent.me, object_id, recipe)

    def end(self, object_id: bytes, reason: str) -> None:
        if object_id in self._actors:
            self._scheduler.actors.end(self._actors[object_id][0], reason, True)

    def node_settled(self, key: int) -> None:
        self._unsettled.discard(key)
        while self._unclaimed and not self._unsettled:
            object_id = self._unclaimed.pop()
            if object_id in self._rows:
                had_started = self._rows[object_id]["state"][1]
                report = "No node had it any more when the head was restarted."
                actor = self._actors[object_id][0]
                self._agent.cluster.supervision.resume(actor, report if had_started else None)

    def _declare(
        self,
        creator: Member,
        object_id: bytes,
        name: Name | None,
        interface: bytes,
        description: dict[str, Any],
        job: dict[str, Any],
    ) -> tuple[bytes, bytes] | None:
        existing = None if name is None else self._head.names.claim(object_id, name, interface)
        if existing is None and object_id not in self._rows:
            row = {"name": name, "interface": interface, "description": description, "job": job}
            self._head.journal.set("actors", object_id, {**row, "creator": creator.key})
            self._supervise(creator, object_id, row)
        return existing

    def _supervise(self, creator: Member, object_id: bytes, row: dict[str, Any]) -> Actor:
        scheduler, holder = self._scheduler, Process(0)
        definition = scheduler.define(
            self._agent.job(row["job"]),
            scheduler.objects.add_fresh(holder),
            row["description"],
            None,
        )
        record = scheduler.objects.obtain(object_id)
        scheduler.objects.take(holder, record)
        actor = scheduler.actors.declare(creator, record, definition, row["name"], row["interface"])
        self._rows[object_id], self._actors[object_id] = row, (actor, holder)
        if actor.state == ActorState.DEAD:
            self._changed(actor)
        return actor

    def _construct(
        self, _: Member, object_id: bytes, recipe: dict[str, Any]
    ) -> Callable[..., None]:
        row = self._rows.get(object_id)
        if row is not None and "recipe" not in row:
            row["recipe"] = recipe
            self._head.journal.set("actors", object_id, dict(row))
            # If it began before that was stored, the next head would construct it a second time.
            supervision, actor = self._agent.cluster.supervision, self._actors[object_id][0]
            supervision.construct(actor, recipe, 0)
            self._head.journal.after_commit(partial(supervision.resume, actor, None))
        # Its creator holds the arguments until this node does.
        return lambda reply: self._agent.bus.after_barrier(partial(reply, None))

    def _changed(self, actor: Actor) -> None:
        object_id, journal = actor.record.binary(), self._head.journal
        if object_id not in self._rows:
            return
        if actor.state != ActorState.DEAD:
            journal.set(
                "actor_states", object_id, (actor.restart_count, actor.state == ActorState.ALIVE)
            )
            return
        del self._rows[object_id]
        self._scheduler.objects.give_up_all(self._actors.pop(object_id)[1])
        self._head.names.release(object_id)
        journal.delete("actors", object_id)
        journal.delete("actor_states", object_id)
        journal.purge()  # Its row had its env_vars and its arguments.
        assert actor.death is not None
        self._head.submissions.actor_died(object_id, actor.death)


def _check_stored(object_id: bytes, row: dict[str, Any]) -> None:
    """Check what the core takes on trust. Whatever else is wrong raises where it is used."""
    constraint = row.get("recipe", row["description"])["constraint"]
    match row["description"], row["name"], constraint:
        case {"kind": "constructor", "result_count": 0}, None | (str(), str()), None | (_, _, _):
            return
    raise ValueError(f"the actor {object_id.hex()} has a wrong description, name or constraint")
