"""Keeps the other nodes' view of this node's load fresh, and this node's views of theirs."""

from __future__ import annotations

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Member
from raylite._core.scheduler.resources import Resources
from raylite._daemon.member.head_client import HeadClient
from raylite._protocol.messages import ViewChanged, Views
from raylite._protocol.specs import View


class ViewExchange:
    def __init__(self, cluster: Cluster, head: HeadClient) -> None:
        self._cluster = cluster
        self._bus = cluster.bus
        self._head = head
        # The last view that was sent, with the head that got it.
        self._published: tuple[Member | None, View] | None = None
        self._bus.on(Views, self.receive)

    def publish(self) -> None:
        """Send the head this node's view, if the view has changed or remote tasks came or went.

        Other nodes adjust their copy of the view as they send tasks, and a fresh view corrects
        that.
        """
        me = self._bus.me
        view: View = {
            "sites": {name: (site.total(), site.free()) for name, site in me.sites.items()},
            "free_soon": self._cluster.scheduler.local.reservations.free_soon(),
            "is_draining": me.is_draining,
            "is_drain_blocked": me.is_drain_blocked,
            "holders": me.holders,
            "waiting": me.waiting,
            "store_bytes": me.store_bytes,
        }
        is_due = self._cluster.take_traffic() or (self._head.head, view) != self._published
        if is_due and self._head.tell(ViewChanged(view)):
            self._published = self._head.head, view

    def receive(self, head: Member, views: dict[int, View]) -> None:
        own = self._cluster.scheduler.local.resources
        for key, view in views.items():
            member = self._bus.member(key)
            if member is self._bus.me or not member.is_alive:
                continue
            if (
                member.sites.keys() != view["sites"].keys()
                or member.is_draining != view["is_draining"]
                or member.is_drain_blocked != view["is_drain_blocked"]
            ):
                member.is_draining = view["is_draining"]
                member.is_drain_blocked = view["is_drain_blocked"]
                member.sites = {
                    name: Resources(total, None, own) for name, (total, _) in view["sites"].items()
                }
                self._cluster.sites_changed()
            for name, (_, free) in view["sites"].items():
                member.sites[name].set_free(free)
            member.holders, member.waiting = view["holders"], view["waiting"]
            member.store_bytes = view["store_bytes"]
        self._cluster.room_changed()
