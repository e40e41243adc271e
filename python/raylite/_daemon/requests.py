"""What clients can ask of the daemon, apart from the hot frames. Each method gets the asker."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from raylite._core.node.postmortem import admit_debugger
from raylite._core.scheduler.records import Definition, Kind, Process, Record, Task, Worker
from raylite._core.serialization.encoder import encode_plain
from raylite._daemon.cluster_requests import ClusterRequests, Later
from raylite._daemon.workers.links import Link


class Requests(ClusterRequests):
    def ping(self, _: Process) -> None:
        """The answer shows that all earlier frames have been handled."""

    def join(self, driver: Process, settings: dict[str, Any]) -> dict[str, Any]:
        return self._node.drivers.join(driver, settings)

    def leave(self, driver: Process, failure: str | None) -> None:
        """The driver is about to go."""
        assert driver.job is not None
        self._node.history.job_ended(driver, failure)
        self._node.reports.flush(driver.job.settings["job_id"])

    def await_output(self, driver: Process) -> Later:
        """After `leave`. All that its workers have printed precedes the answer True."""
        assert driver.job is not None
        return partial(self._node.reports.await_flush, driver.job.settings["job_id"])

    def errors_read(self, _: Process, object_ids: list[bytes]) -> None:
        for record in filter(None, map(self._record, object_ids)):
            record.is_unread = False

    def exiting(self, worker: Worker, threads: list[str]) -> None:
        self._node.workers.processes[worker].exit.enter(threads)

    def started(self, worker: Worker, pid: int) -> None:
        worker.pid = pid
        self._node.scheduler.worker_started(worker)

    def preload(self, worker: Worker, modules: list[str]) -> None:
        """The worker has imported these modules, which later workers could inherit instead."""
        fork_server = self._node.workers.processes[worker].fork_server
        if fork_server is not None:
            fork_server.preload(modules)

    def runtime_env_failed(self, worker: Worker, cause: str) -> None:
        from raylite._daemon.workers.setups import give_up

        give_up(self._node, worker, cause)

    def has_variables(self, _: Process, names: tuple[str, ...]) -> list[str]:
        """Return those of these environment variables that the node was started with."""
        return [name for name in names if name in os.environ]

    def printed(self, driver: Process, size: int) -> None:
        self._node.reports.printed(driver, size)

    def span(self, process: Process, *span: Any) -> None:
        is_driver = not isinstance(process, Worker)
        self._node.history.spans.append((process.number, process.pid, is_driver, *span))

    def drain_output(self, worker: Worker) -> None:
        for stream in self._node.workers.processes[worker].streams:
            stream.drain()

    def stacks_taken(self, process: Process, threads: list[dict[str, Any]]) -> None:
        for listener in self._node.stack_listeners:
            listener(process, threads)

    def define(self, process: Process, object_id: bytes, description: dict[str, Any]) -> None:
        scheduler = self._node.scheduler
        assert process.job is not None
        scheduler.define(process.job, scheduler.objects.add(process, object_id), description, None)
        if description.get("uses_numpy"):
            self._node.fork_servers.preload_numpy()

    def cancel(self, _: Process, object_id: bytes, force: bool, recursive: bool) -> bool:
        """Return False if it is refused, for being forced on an actor's call."""
        record = self._record(object_id)
        if record is not None:
            if force and record.task is not None and record.task.actor is not None:
                return False
            self._node.agent.cluster.cancel(record, force, recursive, "cancel() was called")
        return True

    def interrupted(self, _: Process, object_id: bytes) -> None:
        """A cancelled task has been told so. What it submits from now on is its clean-up."""
        record = self._record(object_id)
        if record is not None and record.task is not None:
            record.task.cancels_children = False

    def time_task(self, worker: Worker, object_id: bytes) -> None:
        """A task that has a timeout has begun."""
        self._node.workers.processes[worker].time(self._task(object_id))

    def await_reader(self, process: Process, object_id: bytes, count: int, permit: bytes) -> None:
        scheduler = self._node.scheduler
        record = scheduler.objects.add(process, permit)
        stream = self._record(object_id)
        if stream is None or stream.task is None:  # In local mode, a killed worker may still ask.
            scheduler.objects.complete(record, encode_plain(-1), None, None, False)
        else:
            scheduler.tasks.streams.await_reader(stream.task, count, record)

    def has_read(self, _: Process, object_id: bytes, count: int) -> None:
        record = self._record(object_id)
        if record is not None and record.task is not None:
            self._node.scheduler.tasks.streams.has_read(record.task, count)

    def drop_stream(self, reader: Process, object_id: bytes, first_index: int) -> None:
        self._node.scheduler.tasks.streams.drop(reader, object_id, first_index)

    def count_calls(self, caller: Process, object_id: bytes) -> int:
        scheduler = self._node.scheduler
        actor = scheduler.actors.at(scheduler.objects.obtain(object_id))
        return scheduler.actors.count_calls(actor, caller)

    def keep_for_job(self, process: Process, object_id: bytes) -> None:
        record = self._record(object_id)
        if record is not None and process.job is not None:
            self._node.scheduler.objects.take(
                process.job.keeper if process.job.driver else process, record
            )

    def keep_pins(self, process: Process) -> None:
        self._link(process).keep_pins()

    def open_metrics(self, process: Process) -> bool:
        if (fd := self._link(process).take_metrics_buffer()) is not None:
            self._node.telemetry.buffers.open(process, fd)
        return fd is not None

    def add_series(self, process: Process, *series: Any) -> None:
        self._node.telemetry.buffers.add_series(process, *series)

    def publish_document(self, _: Process, *update: Any) -> None:
        self._node.telemetry.tell_head("document", *update)

    def start_dashboard(self, process: Process, settings: dict[str, Any]) -> Later:
        return partial(self._node.telemetry.dashboard.start, process, settings)

    def stop_dashboard(self, _: Process) -> Later:
        return self._node.telemetry.dashboard.stop_and_wait

    def kill_actor(self, process: Process, object_id: bytes, no_restart: bool) -> None:
        record = self._record(object_id)
        if record is None:
            return
        actor = self._node.scheduler.actors.at(record)
        if no_restart:
            reason = f"kill() was called on it, by pid {process.pid}."
            self._node.scheduler.actors.end(actor, reason, True)
        else:
            self._node.agent.cluster.supervision.restart(actor)

    def exit_actor(self, worker: Worker, reason: str, call: bytes | None) -> None:
        assert worker.actor is not None
        record = None if call is None else self._record(call)
        if record is not None and record.task is not None:
            self._node.scheduler.tasks.history.note_exit(record.task)
        self._node.scheduler.actors.end(worker.actor, reason, False)

    def explain(self, _: Process, object_id: bytes) -> Later:
        follow = self._node.traces.follow
        return lambda reply: follow(object_id, lambda trace: reply("\n".join(trace.lines)))

    def expect_debugger(self, asker: Process) -> Later | None:
        """The asker is about to become gdb. The answer is None, or why a pause is not safe."""
        admit_debugger(asker.pid)
        membership = self._node.membership
        return None if membership is None else partial(membership.expect_debugger, asker.pid)

    def counts(self, _: Process) -> dict[str, int]:
        """Say how much of everything there is, so that tests can find leaks."""
        scheduler, store = self._node.scheduler, self._node.store
        # Each process keeps a bounded cache of the methods that it has called. Those are no leak.
        attachments = (record.attachment for record in scheduler.objects.all_records())
        cached = sum(isinstance(a, Definition) and a.kind == Kind.METHOD for a in attachments)
        return {
            "objects": len(scheduler.objects) - cached,
            "inline_bytes": scheduler.objects.inline_bytes,
            "tasks": scheduler.tasks.open_count,
            "actors": len(scheduler.actors.living),
            "workers": len(scheduler.local.workers),
            "blobs": store.blob_count,
            "pinned_bytes": store.pinned_bytes,
            "disk_bytes": store.disk_bytes,
            "sent_bytes": self._node.transfers.sent_bytes,
            "known_nodes": len(self._node.agent.bus.members),
            "known_jobs": len(self._node.agent.known_jobs),
            "routes": self._node.agent.cluster.count_routes(),
        }

    def _link(self, process: Process) -> Link:
        if not isinstance(process, Worker):
            return self._node.drivers.link_of(process)
        link = self._node.workers.processes[process].link
        assert link is not None
        return link

    def _task(self, object_id: bytes) -> Task:
        """Return the task that the asker is running."""
        task = self._node.scheduler.objects.obtain(object_id).task
        assert task is not None
        return task

    def _record(self, object_id: bytes) -> Record | None:
        return self._node.scheduler.objects.lookup(object_id)
