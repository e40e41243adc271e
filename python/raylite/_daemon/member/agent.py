"""A node as a member of the cluster: it registers with each head, and learns of other nodes.

Like the scheduler, the agent and its parts do no I/O and read no clock, so they run in the
simulation too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.effects import Effects
from raylite._core.scheduler.records import Actor, ActorState, Job, Member, SchedulingClass
from raylite._daemon.member import feasibility
from raylite._daemon.member.bundles import Bundles
from raylite._daemon.member.drain import Drain
from raylite._daemon.member.head_client import HeadClient
from raylite._daemon.member.jobs import Jobs
from raylite._daemon.member.past_members import PastMembers
from raylite._daemon.member.recent_deaths import death_order
from raylite._daemon.member.views import ViewExchange
from raylite._protocol import messages
from raylite._protocol.requests import HeadRequest
from raylite._protocol.specs import JobSettings, NodeFacts, NodeRow, View


class Agent:
    def __init__(self, key: int, facts: NodeFacts, lineage_bytes: int, effects: Effects) -> None:
        self.cluster = Cluster(key, facts["resources"], lineage_bytes, effects, self, messages)
        self.bus = self.cluster.bus
        self.bus.me.facts = facts
        self.head = HeadClient(self.bus)
        self.jobs = Jobs(self.cluster, self.head)
        self.views = ViewExchange(self.cluster, self.head)
        self.bundles = Bundles(self.cluster, self.head, self.views)
        self.drain = Drain(self.cluster, self.head, self.jobs, self.views)
        # Called at each registration, so again with each new head.
        self.on_registered: list[Callable[[], None]] = []
        self.on_member_died: list[Callable[[Member], None]] = []
        # Called too, unless this node learns of a death that was settled before it asked or joined.
        self.on_death_news: Callable[[Member], None] = lambda member: None
        # Called when this node stops being a member, with the reason and whether it was drained.
        self.on_left: Callable[[str, bool], None] = lambda reason, was_drained: None
        self.on_actor_change: Callable[[Actor], None] | None = None  # Set on the head.
        self._owes_claims = False
        self._past = PastMembers(self.bus)
        self.bus.on(messages.Registered, self._registered)
        self.bus.on(messages.NodeChanged, self._node_changed)

    def head_found(self, key: int) -> None:
        """Register with the first head, or with one that has replaced it."""
        head = self.bus.members.setdefault(key, Member(key))
        self.head.head_found(head)
        self.bundles.drop_uncommitted()
        self.bus.send(head, messages.Register(self.bus.me.facts, self.bundles.committed()))

    def tick(self) -> None:
        self.bundles.tick()
        self.drain.tick()
        self.views.publish()
        actors = self.cluster.scheduler.actors.living
        if self._owes_claims and not any(map(_is_being_adopted, actors)):
            self._owes_claims = False
            self.bus.after_barrier(partial(self.head.ask, messages.ActorsClaimed()))

    def left(self, reason: str, was_drained: bool) -> None:
        if was_drained:
            self.drain.finish()
        self.on_left(reason, was_drained)

    # The compiled core calls the methods below.

    def ask_head(
        self, request: HeadRequest[Any], callback: Callable[[Any], None] | None = None
    ) -> None:
        self.head.ask(request, callback)

    def job(self, settings: JobSettings) -> Job:
        return self.jobs.get(settings)

    def describe_unknown(self, member: Member) -> None:
        learn = partial(self._node_changed, self.bus.me, member.key)
        self.head.ask(messages.DescribeNode(member.key), learn)

    def find_feasible_nodes(self, scheduling_class: SchedulingClass) -> feasibility.FeasibleNodes:
        return feasibility.find_feasible_nodes(self.bus, self.bundles.is_removed, scheduling_class)

    def actor_changed(self, actor: Actor) -> None:
        if actor.state == ActorState.DEAD and (actor.name or not actor.is_supervised):
            self.head.ask(messages.ReleaseName(actor.record.binary()))
        if self.on_actor_change is not None:
            self.on_actor_change(actor)

    # Messages from the head.

    def _registered(
        self,
        head: Member,
        nodes: dict[int, NodeRow],
        views: dict[int, View],
        ended_jobs: list[str],
    ) -> None:
        for key in nodes:
            self.bus.members.setdefault(key, Member(key))
        self.head.registered()
        # Drained nodes come first, since their objects may have passed to a node that then died.
        for key, row in sorted(nodes.items(), key=lambda item: not item[1]["successor"]):
            self._apply(self.bus.members.setdefault(key, Member(key)), row)
        # The last head may have died before it could announce that these are forgotten.
        missed = {
            key: _forgotten_row(member)
            for key, member in self.bus.members.items()
            if not (member.is_alive or key in nodes or member in self._past)
        }
        for key, row in missed.items():
            self._apply(self.bus.members[key], row)
        for key, row in sorted((missed | nodes).items(), key=lambda item: death_order(item[1])):
            self._note_if_past(key, row)
        self.views.receive(head, views)
        self.jobs.catch_up(set(ended_jobs))
        self.cluster.supervision.locate_detached()
        self._owes_claims = True
        self.tick()
        for callback in self.on_registered:
            callback()

    def _node_changed(self, _: Member, key: int, row: NodeRow) -> None:
        if key in self.bus.members or not row["is_forgotten"]:
            self._apply(self.bus.members.setdefault(key, Member(key)), row)
            self._note_if_past(key, row)

    def _note_if_past(self, key: int, row: NodeRow) -> None:
        if row["is_forgotten"] and self.bus.members.get(key, self.bus.me) is not self.bus.me:
            self._past.note(self.bus.members[key], row)

    def _apply(self, member: Member, row: NodeRow) -> None:
        if member is self.bus.me:
            if row["reason"] is not None:
                self.left(row["reason"], bool(row["successor"]))
            return
        if row["facts"] is not None:
            member.facts = row["facts"]
        if row["reason"] is None:
            self.cluster.sites_changed()
            return
        if member.is_alive:
            successor = self.bus.member(row["successor"]) if row["successor"] else None
            member.has_left = row.get("has_left", False)
            self.cluster.member_died(member, row["reason"], successor)
            self.jobs.member_died(member)
            self.drain.member_died(member)
            self._past.member_died(member)
            for callback in self.on_member_died:
                callback(member)
            if not row["is_forgotten"]:
                self.on_death_news(member)
        if row["is_forgotten"]:
            self.cluster.forget(member)
        else:
            self.bus.after_barrier(partial(self.head.ask, messages.NodeFenced(member.key)))


def _forgotten_row(member: Member) -> NodeRow:
    facts = member.facts or None
    return {"facts": facts, "reason": member.reason, "successor": 0, "is_forgotten": True}


def _is_being_adopted(actor: Actor) -> bool:
    """Whether a head that has died placed the actor here, and its constructor is still running."""
    owner_node = None if actor.constructor is None else actor.constructor.owner_node
    return owner_node is not None and not owner_node.is_alive
