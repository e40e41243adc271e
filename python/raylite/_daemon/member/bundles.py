"""A node's part in placement groups: it sets resources aside for bundles, in two phases."""

from __future__ import annotations

from collections import OrderedDict
from functools import partial
from typing import NamedTuple

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Member
from raylite._core.scheduler.resources import Resources, Shape
from raylite._daemon.member.head_client import HeadClient
from raylite._daemon.member.views import ViewExchange
from raylite._protocol import messages, requests
from raylite._protocol.specs import BundleId

_REMEMBERED_REMOVALS = 1000


class _Reservation(NamedTuple):
    shape: Shape
    gpus: tuple[int, ...]
    site: Resources


class Bundles:
    def __init__(self, cluster: Cluster, head: HeadClient, views: ViewExchange) -> None:
        self._removed: OrderedDict[bytes, None] = OrderedDict()  # The latest groups to be removed.
        self._awaited: set[bytes] = set()  # The groups that the head has been asked about.
        self._head = head
        self._cluster = cluster
        self._bus = cluster.bus
        self._scheduler = cluster.scheduler
        self._views = views
        self._resources = cluster.scheduler.local.resources
        self._reservations: dict[BundleId, _Reservation] = {}
        self._vacating: list[_Reservation] = []  # Released reservations that workers still use.
        self._bus.on(messages.SaveUp, lambda _, *fields: cluster.scheduler.local.save_up(*fields))
        self._bus.on(messages.PrepareBundles, self._prepare)
        self._bus.on(messages.CommitBundles, self._commit)
        self._bus.on(messages.ReleaseBundles, self._release)
        self._bus.on(messages.GroupRemoved, self._group_removed)

    def is_removed(self, group_id: bytes) -> bool:
        """Whether a group that offers no site for some work is known to have been removed.

        If not, the head is asked, since the removal may have been long ago. Should the head say so,
        all waiting work is looked at again.
        """
        if group_id not in self._removed and group_id not in self._awaited:
            self._awaited.add(group_id)
            self._head.ask(requests.AwaitGroup(group_id), partial(self._group_settled, group_id))
        return group_id in self._removed

    def committed(self) -> list[BundleId]:
        return [name for name in self._reservations if name in self._bus.me.sites]

    def drop_uncommitted(self) -> None:
        me = self._bus.me
        self._release(me, [name for name in self._reservations if name not in me.sites])

    def tick(self) -> None:
        if self._vacating:
            in_use = {worker.site for worker in self._scheduler.local.workers}
            for reservation in self._vacating:
                if reservation.site not in in_use:
                    self._resources.release(reservation.shape, reservation.gpus)
            self._vacating = [each for each in self._vacating if each.site in in_use]
            self._cluster.room_changed()

    def _prepare(
        self, head: Member, attempt: int, bundles: dict[BundleId, dict[str, float]]
    ) -> None:
        """Reserve the bundles. If any does not fit, the head has the others released."""
        for name, amounts in bundles.items():
            shape = self._resources.shape(amounts)
            if self._bus.me.is_draining or not self._resources.fits(shape):
                break
            gpus = self._resources.acquire(shape)
            site = Resources(amounts, gpus, self._resources)
            self._reservations[name] = _Reservation(shape, gpus, site)
        self._views.publish()
        has_all = bundles.keys() <= self._reservations.keys()
        self._bus.send(head, messages.BundlesPrepared(attempt, has_all))

    def _commit(self, _: Member, bundles: list[BundleId]) -> None:
        self._bus.me.sites.update((name, self._reservations[name].site) for name in bundles)
        self._cluster.sites_changed()
        self._views.publish()

    def _release(self, _: Member, bundles: list[BundleId]) -> None:
        scheduler = self._scheduler
        gone = [self._reservations.pop(name) for name in bundles if name in self._reservations]
        for name in bundles:
            self._bus.me.sites.pop(name, None)
        self._cluster.sites_changed()
        sites = {reservation.site for reservation in gone}
        for worker in [each for each in scheduler.local.workers if each.site in sites]:
            if worker.actor is None:
                scheduler.end_worker(worker, True)
            else:
                scheduler.actors.end(worker.actor, "its placement group was removed.", True)
        self._vacating += gone
        self.tick()
        self._views.publish()

    def _group_settled(self, group_id: bytes, is_created: bool) -> None:
        self._awaited.remove(group_id)
        if not is_created:
            self._group_removed(self._bus.me, group_id)

    def _group_removed(self, head: Member, group_id: bytes) -> None:
        self._removed[group_id] = None
        if len(self._removed) > _REMEMBERED_REMOVALS:
            self._removed.popitem(last=False)
        self._release(head, [name for name in self._reservations if name[0] == group_id])
