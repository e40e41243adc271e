"""Requests about tasks, generators and objects that have no frame of their own."""

from __future__ import annotations

from functools import partial

from raylite._core.cluster.cluster import Cluster
from raylite._core.scheduler.records import Process, Task
from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.observe.traces import Traces
from raylite._daemon.workers.fork_servers import ForkServers
from raylite._protocol import requests
from raylite._protocol.requests import Later
from raylite._protocol.specs import Description


class TaskRequests:
    def __init__(self, cluster: Cluster, fork_servers: ForkServers, traces: Traces) -> None:
        self._cluster = cluster
        self._scheduler = cluster.scheduler
        self._objects = cluster.scheduler.objects
        self._streams = cluster.scheduler.tasks.streams
        self._fork_servers = fork_servers
        self._traces = traces

    def serve(self, dispatcher: Dispatcher[Process]) -> None:
        dispatcher.on(requests.Ping, lambda _: None)
        dispatcher.on(requests.Define, self._define)
        dispatcher.on(requests.Cancel, self._cancel)
        dispatcher.on(requests.TaskInterrupted, self._interrupted)
        dispatcher.on(requests.MarkErrorsRead, self._mark_errors_read)
        dispatcher.on(requests.KeepForJob, self._keep_for_job)
        dispatcher.on(requests.Explain, self._explain)
        dispatcher.on(requests.WaitForAny, self._wait_for_any)
        dispatcher.on(requests.PauseGenerator, self._pause_generator)
        dispatcher.on(requests.MarkItemsRead, self._mark_items_read)
        dispatcher.on(requests.DropGenerator, self._drop_generator)

    def _define(self, process: Process, definition_id: bytes, description: Description) -> None:
        assert process.job is not None
        record = self._objects.add(process, definition_id)
        self._scheduler.define(process.job, record, description, None)
        if description.get("uses_numpy"):
            self._fork_servers.preload_numpy()

    def _cancel(self, _: Process, object_id: bytes, force: bool, recursive: bool) -> bool:
        record = self._objects.lookup(object_id)
        if record is not None:
            if force and record.task is not None and record.task.actor is not None:
                return False
            record.is_unread = False  # The task may have failed just before.
            self._cluster.cancel(record, force, recursive, "cancel() was called")
        return True

    def _interrupted(self, _: Process, task_id: bytes) -> None:
        if (task := self._task(task_id)) is not None:
            task.was_interrupted, task.cancels_children = True, False

    def _mark_errors_read(self, _: Process, object_ids: list[bytes]) -> None:
        for record in filter(None, map(self._objects.lookup, object_ids)):
            record.is_unread = False

    def _keep_for_job(self, process: Process, object_id: bytes) -> None:
        record = self._objects.lookup(object_id)
        if record is not None and process.job is not None:
            self._objects.add_reference(
                process.job.reference_holder if process.job.driver else process, record
            )

    def _explain(self, _: Process, object_id: bytes, patience_s: float) -> Later[str]:
        follow = partial(self._traces.follow, object_id, patience_s=patience_s)
        return lambda reply: follow(lambda trace: reply("\n".join(trace.lines)))

    def _wait_for_any(self, _: Process, task_id: bytes, object_ids: list[bytes]) -> None:
        if (task := self._task(task_id)) is not None and task.worker is not None:
            task.alternatives = list(filter(None, map(self._objects.lookup, object_ids))) or None

    def _pause_generator(
        self, process: Process, task_id: bytes, count: int, permit_id: bytes
    ) -> None:
        permit = self._objects.add(process, permit_id)
        if (task := self._task(task_id)) is None:  # In local mode, a killed worker may still ask.
            self._objects.complete(permit, encode_plain(-1), None, None, False)
        else:
            self._streams.await_reader(task, count, permit)

    def _mark_items_read(self, _: Process, task_id: bytes, count: int) -> None:
        if (task := self._task(task_id)) is not None:
            self._streams.has_read(task, count)

    def _drop_generator(self, reader: Process, task_id: bytes, first_unread: int) -> None:
        self._streams.drop(reader, task_id, first_unread)

    def _task(self, task_id: bytes) -> Task | None:
        record = self._objects.lookup(task_id)
        return None if record is None else record.task
