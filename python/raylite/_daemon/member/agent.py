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
        self.bundles = Bundles(self.cluster, self.views)
        self.drain = Drain(self.cluster, self.head, self.jobs, self.views)
        # Called at each registration, so again with each new head.
        self.on_registered: list[Callable[[], None]] = []
        self.on_member_died: list[Callable[[Member], None]] = []
        # Called when this node stops being a member, with the reason and whether it was drained.
        self.on_left: Callable[[str, bool], None] = lambda reason, was_drained: None
        self.on_actor_change: Callable[[Actor], None] | None = None  # Set on the head.
        self._owes_claims = False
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
        return feasibility.find_feasible_nodes(self.bus, self.bundles.removed, scheduling_class)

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
        removed_groups: list[bytes],
        ended_jobs: list[str],
    ) -> None:
        for key in nodes:
            self.bus.members.setdefault(key, Member(key))
        self.head.registered()
        # Drained nodes come first, since their objects may have passed to a node that then died.
        for key, row in sorted(nodes.items(), key=lambda item: not item[1]["successor"]):
            self._node_changed(head, key, row)
        self.views.receive(head, views)
        self.bundles.removed.update(removed_groups)
        self.jobs.catch_up(ended_jobs)
        self.cluster.supervision.locate_detached()
        self._owes_claims = True
        self.tick()
        for callback in self.on_registered:
            callback()

    def _node_changed(self, _: Member, key: int, row: NodeRow) -> None:
        member = self.bus.members.setdefault(key, Member(key))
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
            for callback in self.on_member_died:
                callback(member)
        if row["is_forgotten"]:
            self.cluster.forget(member)
        else:
            self.bus.after_barrier(partial(self.head.ask, messages.NodeFenced(key)))


def _is_being_adopted(actor: Actor) -> bool:
    """Whether a head that has died placed the actor here, and its constructor is still running."""
    owner_node = None if actor.constructor is None else actor.constructor.owner_node
    return owner_node is not None and not owner_node.is_alive
