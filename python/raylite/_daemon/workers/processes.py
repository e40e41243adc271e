"""Worker processes: starting them, ending them, and telling the scheduler how they died."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from raylite._base.calls import call
from raylite._base.exits import kill_group
from raylite._base.gpus import visible_gpu_ids
from raylite._base.limits import describe_failure
from raylite._core.wire import trail
from raylite._daemon.exit_watch import ExitWatch
from raylite._daemon.workers.deaths import describe_death
from raylite._daemon.workers.exits import WorkerExit
from raylite._protocol import control
from raylite._protocol.runtime_env import SPEC_VARIABLE

if TYPE_CHECKING:
    import socket

    from raylite._core.node.loop import Timer
    from raylite._core.scheduler.records import Job, Task, Worker
    from raylite._daemon.node import Node
    from raylite._daemon.workers.fork_servers import ForkServer
    from raylite._daemon.workers.links import Link
    from raylite._daemon.workers.output import Stream
    from raylite._daemon.workers.setups import Setup, Setups
    from raylite._protocol.variables import Environment

_INTERRUPT_GRACE_S = 2.0


class WorkerProcess:
    """One worker, from the scheduler's wish for it until its exit."""

    def __init__(self, node: Node, worker: Worker) -> None:
        self.worker = worker
        self.link: Link | None = None
        self.streams: list[Stream] = []
        self.memory_report: str | None = None  # Set if the memory monitor killed it.
        self.was_killed = self.was_disconnected = False
        self._node = node
        self._their_socket: socket.socket | None = None
        self.fork_server: ForkServer | None = None
        self._setup: Setup | None = None
        self._layout: dict[str, Any] | None = None
        self.exit = WorkerExit(node, worker)
        self._was_told_to_exit = False
        self._time_limit: Timer | None = None
        self._watch: ExitWatch | None = None
        self._is_over = False
        self.child_pid = 0  # The template's child: the worker, or what stands in for it.

    def start(self) -> None:
        node, pool = self._node, self.worker.pool
        visible = visible_gpu_ids()
        gpu_ids = [gpu if visible is None else visible[gpu] for gpu in pool.gpus]
        try:
            ours, self._their_socket = control.socket_pair()
            try:
                self.link = node.link(self.worker, ours)
            except OSError:
                ours.close()
                raise
            node.outbox.order(
                self.worker, "begin", pool.job.settings, dict(pool.environment), gpu_ids
            )
        except OSError as error:
            self.refuse(describe_failure("start a worker", error))
        else:
            self.launch()

    def launch(self) -> None:
        node, pool = self._node, self.worker.pool
        if SPEC_VARIABLE in dict(pool.environment):
            self._setup = node.workers.setup_for(pool.job, pool.environment)
            self._setup.admit(self)
        else:
            self.fork(None)

    def fork(self, layout: dict[str, Any] | None) -> None:
        """`layout` says where its runtime_env has been set up."""
        pool, command = self.worker.pool, tuple((layout and layout["command"]) or ())
        self._layout = layout
        try:
            self.fork_server = self._node.fork_servers.get(
                pool.environment, pool.thread_count, command
            )
        except OSError as error:
            self.refuse(describe_failure("start a worker", error))
        else:
            self.fork_server.fork(self)

    def open_descriptors(self) -> list[int]:
        """Return the worker's socket, stdout and stderr, for the caller to send and close."""
        assert self.link is not None and self._their_socket is not None
        self._node.welcome(self.link, self._layout)
        fds = [self._their_socket.detach()]
        try:
            for is_stderr in (False, True):
                reader, writer = call(os.pipe)
                fds.append(writer)
                self.streams.append(self._node.output.open(self.worker, reader, is_stderr))
        except OSError:
            control.close_all(fds)
            raise
        return fds

    def forked(self, pid: int) -> None:
        trail.note(trail.STARTED, pid, "")
        self.child_pid = pid
        self.worker.pid = self.worker.pid or pid
        self._node.workers.by_pid[pid] = self
        if self.was_killed:
            kill_group(pid)

    def refuse(self, report: str) -> None:
        """It could not be started. The scheduler hears of that in a turn of its own."""
        self._node.workers.note_refusal(self.worker, report)
        self._node.loop.later(0, partial(self._end, report, False))

    def orphan(self, report: str) -> None:
        """Its template has died, and will report no exit."""
        if not self.worker.pid:
            self.refuse(report)
            return
        self._watch = ExitWatch(self._node.loop, self.worker.pid, self._reap_orphan)

    def stop(self, at_once: bool) -> None:
        if self._setup is not None and self.fork_server is None:  # There is no process yet.
            self._setup.workers.pop(self, None)
            self._node.loop.later(0, partial(self._end, "", False))
        elif at_once:
            self.was_killed = True
            if self.worker.pid:
                kill_group(self.worker.pid)
        elif not self._was_told_to_exit:
            self._was_told_to_exit = True
            self._node.outbox.order(self.worker, "exit")
            self.exit.enter([])

    def time(self, task: Task) -> None:
        """Interrupt the task when its timeout has passed, and kill it if that does not end it."""

        def expire(ticket: int, force: bool) -> None:
            if task.worker is self.worker and task.ticket == ticket:
                if not force:
                    self._time_limit = later(_INTERRUPT_GRACE_S, partial(expire, ticket, True))
                self._node.scheduler.time_out(task, force)

        later = self._node.loop.later
        if self._time_limit is not None:
            self._time_limit.cancel()
        timeout_s = task.definition.description["timeout"]
        self._time_limit = later(timeout_s, partial(expire, task.ticket, False))

    def exited(self, code: int | None) -> None:
        assert self.link is not None
        trail.note(trail.EXITED, self.worker.pid, f"code {code}")
        self.link.close()  # Its last results count.
        for stream in self.streams:
            stream.close()
        if self.worker.is_leaving and self.memory_report is None and not self.worker.sent.count:
            me = self._node.agent.me
            self._end(f"The {me} was drained." if me.is_draining else "", False)
        else:
            self._end(*describe_death(self._node, self, code))

    def _reap_orphan(self) -> None:
        self._node.fork_servers.reap()
        if not self._is_over:
            self.exited(None)

    def _end(self, report: str, lacked_memory: bool) -> None:
        if self._is_over:
            return
        self._is_over = True
        for resource in (self.link, self._their_socket, self._watch, self.exit, *self.streams):
            if resource is not None:
                resource.close()
        if self._time_limit is not None:
            self._time_limit.cancel()
        if self.fork_server is not None:
            self.fork_server.workers.remove(self)
        if self._setup is not None:
            self._setup.workers.pop(self, None)
        self._node.workers.remove(self)
        is_meant = self.worker.is_leaving or self._node.is_stopping
        self._node.history.worker_ended(self.worker, report, lacked_memory, is_meant)
        self._node.scheduler.worker_died(self.worker, report, lacked_memory)
        self.worker.peer = None


class Workers:
    def __init__(self, node: Node) -> None:
        self.processes: dict[Worker, WorkerProcess] = {}
        self.by_pid: dict[int, WorkerProcess] = {}
        self.setups: Setups | None = None  # Until a runtime_env needs one.
        self._node = node
        self._refused_jobs: WeakSet[Job] = WeakSet()
        self._when_empty: Callable[[], None] | None = None

    def start(self, worker: Worker) -> None:
        kind = WorkerProcess
        if worker.pool.job.settings.get("local_mode"):
            from raylite._daemon.workers.thread_workers import WorkerThread

            kind = WorkerThread
        process = self.processes[worker] = kind(self._node, worker)
        if self._node.is_stopping:
            process.refuse("The node is stopping.")
        else:
            self._node.erasure.note_worker(worker)
            process.start()

    def stop(self, worker: Worker, at_once: bool) -> None:
        self.processes[worker].stop(at_once)

    def setup_for(self, job: Job, environment: Environment) -> Setup:
        if self.setups is None:
            from raylite._daemon.workers.setups import Setups

            self.setups = Setups(self._node)
        return self.setups.get(job, environment)

    def prepare(self, _: object, settings: dict[str, Any]) -> None:
        """A job has begun. Set up its runtime_env now, so that its first task need not wait."""
        if SPEC_VARIABLE in settings["env_vars"] and not self._node.is_stopping:
            environment = tuple(sorted(settings["env_vars"].items()))
            self.setup_for(self._node.agent.job(settings), environment)

    def exited(self, pid: int, code: int) -> None:
        if pid in self.by_pid:
            self.by_pid[pid].exited(code)
        elif self.setups is not None and pid in self.setups.by_pid:
            self.setups.by_pid.pop(pid).exited(code)

    def note_refusal(self, worker: Worker, report: str) -> None:
        """Say once that workers are short, since tasks may go on with fewer and hide it."""
        job = worker.pool.job
        if job not in self._refused_jobs and not self._node.is_stopping:
            self._refused_jobs.add(job)
            self._node.report(job, report)

    def remove(self, process: WorkerProcess) -> None:
        del self.processes[process.worker]
        self.by_pid.pop(process.child_pid, None)
        if self._when_empty is not None and not self.processes:
            self._when_empty()

    def end_all(self, when_done: Callable[[], None]) -> None:
        """Let idle workers run their exit handlers, and kill the others."""
        self._when_empty = when_done
        scheduler = self._node.scheduler
        for actor in list(scheduler.actors.living):
            is_busy = actor.worker is not None and actor.worker.sent.count > 0
            scheduler.actors.end(actor, "its node was stopped.", is_busy)
        for worker, process in list(self.processes.items()):
            process.exit.hurry()
            if not worker.is_leaving:
                scheduler.end_worker(worker, worker.sent.count > 0)
        if not self.processes:
            when_done()

    def kill_all(self) -> None:
        for process in self.processes.values():
            process.stop(True)
