"""What clients can ask of the daemon, apart from the hot frames. Each method gets the asker."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, Any

from raylite._core.scheduler.records import Actor, Definition, Kind, Process, Record, Worker
from raylite._node import explanations

if TYPE_CHECKING:
    from raylite._node.daemon import Node


class Requests:
    def __init__(self, node: Node) -> None:
        self._node = node

    def ping(self, _: Process) -> None:
        """The answer shows that all earlier frames have been handled."""

    def join(self, driver: Process, settings: dict[str, Any]) -> dict[str, Any]:
        return self._node.drivers.join(driver, settings)

    def leave(self, driver: Process) -> None:
        """The driver is about to go. All that its workers have printed precedes the answer."""
        assert driver.job is not None
        self._node.output.drain(driver.job)

    def started(self, worker: Worker, pid: int) -> None:
        worker.pid = pid
        self._node.scheduler.worker_started(worker)

    def printed(self, driver: Process, size: int) -> None:
        self._node.output.printed(driver, size)

    def drain_output(self, worker: Worker) -> None:
        for stream in self._node.workers.processes[worker].streams:
            stream.drain()

    def define(self, process: Process, binary: bytes, description: dict[str, Any]) -> None:
        scheduler = self._node.scheduler
        scheduler.define(process, scheduler.objects.add(process, binary), description)
        if description.get("uses_numpy"):
            self._node.templates.preload_numpy()

    def cancel(self, _: Process, binary: bytes, force: bool, recursive: bool) -> bool:
        """Return False if it is refused, for being forced on an actor's call."""
        record = self._record(binary)
        if record is not None and record.task is not None:
            if force and record.task.actor is not None:
                return False
            self._node.scheduler.cancel(record.task, force, recursive, "cancel() was called")
        return True

    def interrupted(self, _: Process, binary: bytes) -> None:
        """A cancelled task has been told so. What it submits from now on is its clean-up."""
        record = self._record(binary)
        if record is not None and record.task is not None:
            record.task.cancels_children = False

    def keep_for_job(self, process: Process, binary: bytes) -> None:
        record = self._record(binary)
        if record is not None and process.job is not None:
            self._node.scheduler.objects.take(process.job.driver or process, record)

    def keep_pins(self, process: Process) -> None:
        if isinstance(process, Worker):
            link = self._node.workers.processes[process].link
        else:
            link = self._node.drivers.link_of(process)
        assert link is not None
        link.keep_pins()

    def declare_actor(
        self,
        creator: Process,
        binary: bytes,
        definition_id: bytes,
        name: tuple[str, str] | None,
        interface: bytes,
    ) -> tuple[bytes, bytes] | None:
        """Return None, or, if the name is taken, what `find_actor` returns."""
        scheduler = self._node.scheduler
        if name is not None and name in scheduler.actors.names:
            return self.find_actor(creator, binary, name)
        definition = self._attachment(definition_id)
        assert isinstance(definition, Definition)
        record = scheduler.objects.add(creator, binary)
        scheduler.actors.declare(creator, record, definition, name, interface)
        return None

    def find_actor(
        self, process: Process, binary: bytes, name: tuple[str, str]
    ) -> tuple[bytes, bytes] | None:
        """Return the actor's id and interface. The asker's fresh ref, `binary`, now holds it."""
        actor = self._node.scheduler.actors.names.get(name)
        if actor is None:
            return None
        objects = self._node.scheduler.objects
        objects.complete(objects.add(process, binary), b"", None, [actor.record], False)
        return actor.record.binary(), actor.interface

    def kill_actor(self, process: Process, binary: bytes, no_restart: bool) -> None:
        actor = self._attachment(binary)
        if not isinstance(actor, Actor):
            return
        if no_restart:
            reason = f"kill() was called on it, by pid {process.pid}."
            self._node.scheduler.actors.end(actor, reason, True)
        elif actor.worker is not None:
            self._node.scheduler.end_worker(actor.worker, True)

    def exit_actor(self, worker: Worker, reason: str) -> None:
        assert worker.actor is not None
        self._node.scheduler.actors.end(worker.actor, reason, False)

    def explain(self, _: Process, binary: bytes) -> str:
        return explanations.explain(self._node.scheduler, self._record(binary))

    def cluster_resources(self, _: Process) -> dict[str, float]:
        return self._node.scheduler.placer.resources.total()

    def available_resources(self, _: Process) -> dict[str, float]:
        amounts = self._node.scheduler.placer.resources.free()
        amounts["object_store_memory"] -= self._node.store.used_bytes
        return {name: amount for name, amount in amounts.items() if amount > 0}

    def nodes(self, process: Process) -> list[dict[str, Any]]:
        node = self._node
        described = {
            "NodeID": node.node_id,
            "Alive": True,
            "alive": True,
            "NodeManagerAddress": node.config["ip"],
            "NodeManagerHostname": socket.gethostname(),
            "NodeName": node.config["name"],
            "Resources": self.cluster_resources(process),
            "Labels": {"ray.io/node-id": node.node_id, **node.config["labels"]},
            "DeathReason": 0,
            "DeathReasonMessage": "",
        }
        return [described]

    def counts(self, _: Process) -> dict[str, int]:
        """Say how much of everything there is, so that tests can find leaks."""
        scheduler, store = self._node.scheduler, self._node.store
        # Each process keeps a bounded cache of the methods that it has called. Those are no leak.
        attachments = (record.attachment for record in scheduler.objects.all_records())
        cached = sum(isinstance(a, Definition) and a.kind == Kind.METHOD for a in attachments)
        return {
            "objects": len(scheduler.objects) - cached,
            "inline_bytes": scheduler.objects.inline_bytes,
            "tasks": scheduler.book.open_count,
            "actors": len(scheduler.actors.living),
            "workers": len(scheduler.placer.workers),
            "blobs": store.blob_count,
            "pinned_bytes": store.pinned_bytes,
            "disk_bytes": store.disk_bytes,
        }

    def _record(self, binary: bytes) -> Record | None:
        return self._node.scheduler.objects.lookup(binary)

    def _attachment(self, binary: bytes) -> Actor | Definition | None:
        record = self._record(binary)
        return None if record is None else record.attachment
