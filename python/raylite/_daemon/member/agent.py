"""A node's dealings with the head: joining, requests, views of other nodes, jobs and deaths.

Like the scheduler, it has no I/O and no clock of its own, so it runs in the simulation too.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Actor, ActorState, Job, Member, Process, SchedulingClass
from raylite._core.scheduler.resources import Resources
from raylite._daemon.member import feasibility
from raylite._daemon.member.bundles import Bundles
from raylite._daemon.member.drain import Drain

if TYPE_CHECKING:
    from raylite._core.scheduler.effects import Effects

Answer = Callable[[Any], None]

_RECENT_ENDS = 1000


class _Job(Job):
    """A job that can be referred to weakly."""


class Surroundings(Protocol):
    """What an agent needs of the process that it lives in."""

    def send(self, key: int, messages: list[tuple[Any, ...]]) -> None: ...
    def joined(self) -> None: ...
    def member_died(self, member: Member) -> None: ...
    def left(self, reason: str, was_drained: bool) -> None: ...
    def has_drivers(self) -> bool: ...


class Agent:
    def __init__(
        self,
        key: int,
        facts: dict[str, Any],
        lineage_bytes: int,
        effects: Effects,
        transfers: Any,
        surroundings: Surroundings,
    ) -> None:
        self.surroundings = surroundings
        self.cluster = Cluster(
            key, facts["resources"], lineage_bytes, effects, self, surroundings, transfers
        )
        self.bus = self.cluster.bus
        self.scheduler = self.cluster.scheduler
        self.me = self.bus.me
        self.me.facts = facts
        self.head: Member | None = None
        self.is_registered = False
        self.has_joined = False  # It was once registered, with this head or an earlier one.
        self.jobs: dict[str, Job] = {}  # Those that are running.
        # An ended one is known for as long as something, such as a detached actor, belongs to it.
        self.known_jobs: WeakValueDictionary[str, Job] = WeakValueDictionary()
        self.bundles = Bundles(self)
        self.drain = Drain(self)
        self.on_actor_change: Callable[[Actor], None] | None = None  # Set on the head.
        # Work that was sent before its node knew of the end. Later work says so in its settings.
        self._recent_ends: OrderedDict[str, None] = OrderedDict()
        self._asks: dict[int, tuple[Answer | None, str, tuple[Any, ...]]] = {}
        self._ask_count = 0
        self._view: dict[str, Any] | None = None
        self._owes_claims = False
        self.bus.handlers.update(
            welcome=self._welcome,
            answer=self._answer,
            node=self._node,
            views=self._views,
            job_ended=self._job_ended,
        )

    def head_found(self, key: int) -> None:
        """Register with the first head, or with one that has replaced it."""
        self.is_registered = False
        self.head = self.bus.members.setdefault(key, Member(key))
        self.bundles.drop_uncommitted()
        self.bus.send(self.head, ("register", self.me.facts, self.bundles.committed()))

    def ask_head(self, callback: Answer | None, name: str, *arguments: Any) -> None:
        """Call one of the head's handlers. If the head dies first, the next one is asked."""
        self._ask_count += 1
        self._asks[self._ask_count] = callback, name, arguments
        if self.is_registered and self.head is not None:
            self.bus.send(self.head, ("ask", self._ask_count, name, arguments))

    def living(self) -> list[Member]:
        return [each for each in self.bus.members.values() if each.is_alive and each.facts]

    def tick(self) -> None:
        self.bundles.tick()
        self.drain.tick()
        self.publish_view()
        if self._owes_claims and not any(map(_is_being_adopted, self.scheduler.actors.living)):
            self._owes_claims = False
            self.bus.after_barrier(partial(self.ask_head, None, "claims_made"))

    def publish_view(self) -> None:
        """Tell the head what is free here, if that has changed or others may misjudge it."""
        view = {
            "sites": {name: (site.total(), site.free()) for name, site in self.me.sites.items()},
            "is_draining": self.me.is_draining,
            "holders": self.me.holders,
            "waiting": self.me.waiting,
            "store_bytes": self.me.store_bytes,
        }
        is_due = self.cluster.take_traffic() or view != self._view
        if is_due and self.is_registered and self.head is not None:
            self._view = view
            self.bus.send(self.head, ("view", view))

    def start_job(self, driver: Process, settings: dict[str, Any]) -> None:
        settings["node"] = self.me.key
        driver.job = self._add_job(settings, driver)
        self.ask_head(None, "start_job", settings["job_id"])

    def end_job(self, driver: Process) -> None:
        assert driver.job is not None
        job_id = driver.job.settings["job_id"]
        self.scheduler.driver_gone(driver)
        self._job_ended(self.me, job_id)
        self.ask_head(None, "end_job", job_id)

    # What follows is called by the core.

    def job(self, settings: dict[str, Any]) -> Job:
        job_id = settings["job_id"]
        if (job := self.known_jobs.get(job_id)) is not None:
            return job
        if job_id in self._recent_ends:
            settings["has_ended"] = True
        node = self.bus.member(settings["node"])
        is_running = node.is_alive and node is not self.me and "has_ended" not in settings
        return self._add_job(settings, node if is_running else None)

    def _add_job(self, settings: dict[str, Any], driver: Process | None) -> Job:
        job = self.known_jobs[settings["job_id"]] = _Job(settings, driver)
        if driver is not None:
            self.jobs[settings["job_id"]] = job
        return job

    def inquire(self, member: Member) -> None:
        self.ask_head(partial(self._node, self.me, member.key), "describe_node", member.key)

    def find_feasible_nodes(self, scheduling_class: SchedulingClass) -> feasibility.FeasibleNodes:
        return feasibility.find_feasible_nodes(self, scheduling_class)

    def actor_changed(self, actor: Actor) -> None:
        if actor.state == ActorState.DEAD and (actor.name or not actor.is_supervised):
            self.ask_head(None, "release_name", actor.record.binary())
        if self.on_actor_change is not None:
            self.on_actor_change(actor)

    # Messages from the head.

    def _welcome(self, head: Member, snapshot: dict[str, Any]) -> None:
        for key in snapshot["nodes"]:
            self.bus.members.setdefault(key, Member(key))
        unanswered = list(self._asks.items())
        self.is_registered = self.has_joined = True
        for number, (_, name, arguments) in unanswered:
            self.bus.send(head, ("ask", number, name, arguments))
        # Those that were drained come first, since their objects may have passed to one that died.
        for key, row in sorted(
            snapshot["nodes"].items(), key=lambda item: not item[1]["successor"]
        ):
            self._node(head, key, row)
        self._views(head, snapshot["views"])
        self.bundles.removed.update(snapshot["removed_groups"])
        for job_id, job in list(self.jobs.items()):
            if isinstance(job.driver, Member) and job_id in snapshot["ended_jobs"]:
                self._job_ended(head, job_id)
        self.cluster.supervision.locate_detached()
        self._owes_claims = True
        self._view = None
        self.tick()
        self.surroundings.joined()

    def _answer(self, _: Member, number: int, value: Any) -> None:
        callback = self._asks.pop(number, (None,))[0]
        if callback is not None:
            callback(value)

    def _node(self, _: Member, key: int, row: dict[str, Any]) -> None:
        member = self.bus.members.setdefault(key, Member(key))
        if member is self.me:
            if row["reason"] is not None:
                self.surroundings.left(row["reason"], bool(row["successor"]))
            return
        member.facts = row["facts"]
        if row["reason"] is None:
            self.cluster.sites_changed()
            return
        if member.is_alive:
            successor = self.bus.member(row["successor"]) if row["successor"] else None
            self.cluster.member_died(member, row["reason"], successor)
            for job_id, job in list(self.jobs.items()):
                if job.driver is member:
                    self._job_ended(member, job_id)
            self.drain.member_died(member)
            self.surroundings.member_died(member)
        if row["is_forgotten"]:
            self.cluster.forget(member)
        else:
            self.bus.after_barrier(partial(self.ask_head, None, "fenced", key))

    def _views(self, _: Member, views: dict[int, dict[str, Any]]) -> None:
        own = self.scheduler.local.resources
        for key, view in views.items():
            member = self.bus.member(key)
            if member is self.me or not member.is_alive:
                continue
            if (
                member.sites.keys() != view["sites"].keys()
                or member.is_draining != view["is_draining"]
            ):
                member.is_draining = view["is_draining"]
                member.sites = {
                    name: Resources(total, None, own) for name, (total, _) in view["sites"].items()
                }
                self.cluster.sites_changed()
            for name, (_, free) in view["sites"].items():
                member.sites[name].set_free(free)
            member.holders, member.waiting = view["holders"], view["waiting"]
            member.store_bytes = view["store_bytes"]
        self.cluster.room_changed()

    def _job_ended(self, _: Member, job_id: str) -> None:
        self._recent_ends[job_id] = None
        if len(self._recent_ends) > _RECENT_ENDS:
            self._recent_ends.popitem(last=False)
        self.jobs.pop(job_id, None)
        if (job := self.known_jobs.get(job_id)) is not None:
            job.settings["has_ended"] = True
            if job.driver is not None:
                self.scheduler.end_job(job)


def _is_being_adopted(actor: Actor) -> bool:
    """Whether a head that has died placed the actor here, and its constructor is still running."""
    owner_node = None if actor.constructor is None else actor.constructor.owner_node
    return owner_node is not None and not owner_node.is_alive
