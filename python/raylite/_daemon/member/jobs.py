"""The jobs that a node knows of, and the drivers that are attached to it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container
from weakref import WeakValueDictionary

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Job, Member, Process
from raylite._daemon.member.head_client import HeadClient
from raylite._protocol.messages import AddJob, JobEnded, RemoveJob
from raylite._protocol.specs import JobSettings

_RECENT_ENDS = 1000


class _Job(Job):
    """A job that can be referred to weakly."""


class Jobs:
    def __init__(self, cluster: Cluster, head: HeadClient) -> None:
        self.drivers: list[Process] = []  # The drivers attached here. One may have no job yet.
        self.running: dict[str, Job] = {}
        # An ended job is known for as long as something, such as a detached actor, belongs to it.
        self.known: WeakValueDictionary[str, Job] = WeakValueDictionary()
        self._bus = cluster.bus
        self._scheduler = cluster.scheduler
        self._head = head
        # The jobs that have ended lately. A task may arrive that was sent before its owner node
        # knew of the job's end.
        self._recent_ends: OrderedDict[str, None] = OrderedDict()
        self._bus.on(JobEnded, lambda _, job_id: self._ended(job_id))

    def programs(self) -> list[Process]:
        """Return the attached drivers that do more than read the cluster's state."""
        return [each for each in self.drivers if each.job and not each.job.settings["is_onlooker"]]

    def start(self, driver: Process, settings: JobSettings) -> None:
        driver.job = self._add(settings, driver)
        self._head.ask(AddJob(settings["job_id"]))

    def end(self, driver: Process) -> None:
        assert driver.job is not None
        job_id = driver.job.settings["job_id"]
        self._scheduler.driver_gone(driver)
        self._ended(job_id)
        self._head.ask(RemoveJob(job_id))

    def get(self, settings: JobSettings) -> Job:
        """Return the job that another node has described, which may be new here."""
        job_id = settings["job_id"]
        if (job := self.known.get(job_id)) is not None:
            return job
        if job_id in self._recent_ends:
            settings["has_ended"] = True
        node = self._bus.member(settings["node"])
        is_running = node.is_alive and node is not self._bus.me and "has_ended" not in settings
        return self._add(settings, node if is_running else None)

    def catch_up(self, ended_ids: Container[str]) -> None:
        """End the other nodes' jobs whose end this node has missed."""
        for job_id, job in list(self.running.items()):
            if isinstance(job.driver, Member) and job_id in ended_ids:
                self._ended(job_id)

    def member_died(self, member: Member) -> None:
        for job_id, job in list(self.running.items()):
            if job.driver is member:
                self._ended(job_id)

    def _add(self, settings: JobSettings, driver: Process | None) -> Job:
        job = self.known[settings["job_id"]] = _Job(settings, driver)
        if driver is not None:
            self.running[settings["job_id"]] = job
        return job

    def _ended(self, job_id: str) -> None:
        self._recent_ends[job_id] = None
        if len(self._recent_ends) > _RECENT_ENDS:
            self._recent_ends.popitem(last=False)
        self.running.pop(job_id, None)
        if (job := self.known.get(job_id)) is not None:
            job.settings["has_ended"] = True
            if job.driver is not None:
                self._scheduler.end_job(job)
