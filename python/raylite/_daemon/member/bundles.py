"""A node's part in placement groups: it sets resources aside for bundles, in two phases."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from raylite._core.scheduler.resources import Resources, Shape

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member
    from raylite._daemon.member.agent import Agent

Name = tuple[bytes, int]  # The group's id, and the bundle's index in it.


class _Reservation(NamedTuple):
    shape: Shape
    gpus: tuple[int, ...]
    site: Resources


class Bundles:
    def __init__(self, agent: Agent) -> None:
        self.removed: set[bytes] = set()
        self._agent = agent
        self._resources = agent.scheduler.local.resources
        self._reservations: dict[Name, _Reservation] = {}
        self._vacating: list[_Reservation] = []  # Until their workers have gone.
        agent.bus.handlers.update(
            prepare=self._prepare,
            commit=self._commit,
            release_bundles=self._release,
            group_removed=self._group_removed,
        )

    def committed(self) -> list[Name]:
        return [name for name in self._reservations if name in self._agent.me.sites]

    def drop_uncommitted(self) -> None:
        me = self._agent.me
        self._release(me, [name for name in self._reservations if name not in me.sites])

    def tick(self) -> None:
        if self._vacating:
            in_use = {worker.site for worker in self._agent.scheduler.local.workers}
            for reservation in self._vacating:
                if reservation.site not in in_use:
                    self._resources.release(reservation.shape, reservation.gpus)
            self._vacating = [each for each in self._vacating if each.site in in_use]
            self._agent.cluster.room_changed()

    def _prepare(self, head: Member, attempt: int, bundles: dict[Name, dict[str, float]]) -> None:
        """Reserve the bundles. If any does not fit, the head has the others released."""
        for name, amounts in bundles.items():
            shape = self._resources.shape(amounts)
            if self._agent.me.is_draining or not self._resources.fits(shape):
                break
            gpus = self._resources.acquire(shape)
            site = Resources(amounts, gpus, self._resources)
            self._reservations[name] = _Reservation(shape, gpus, site)
        self._agent.publish_view()
        has_all = bundles.keys() <= self._reservations.keys()
        self._agent.bus.send(head, ("prepared", attempt, has_all))

    def _commit(self, _: Member, names: list[Name]) -> None:
        self._agent.me.sites.update((name, self._reservations[name].site) for name in names)
        self._agent.cluster.sites_changed()
        self._agent.publish_view()

    def _release(self, _: Member, names: list[Name]) -> None:
        scheduler = self._agent.scheduler
        gone = [self._reservations.pop(name) for name in names if name in self._reservations]
        for name in names:
            self._agent.me.sites.pop(name, None)
        self._agent.cluster.sites_changed()
        sites = {reservation.site for reservation in gone}
        for worker in [each for each in scheduler.local.workers if each.site in sites]:
            if worker.actor is None:
                scheduler.end_worker(worker, True)
            else:
                scheduler.actors.end(worker.actor, "its placement group was removed.", True)
        self._vacating += gone
        self.tick()
        self._agent.publish_view()

    def _group_removed(self, head: Member, group_id: bytes) -> None:
        self.removed.add(group_id)
        self._release(head, [name for name in self._reservations if name[0] == group_id])
