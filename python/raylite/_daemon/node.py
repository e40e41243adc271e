"""A node: the daemon's parts, wired together, run, and ended.

The daemon never unpickles, imports no user code, and does no disk I/O on its loop. A local
session is a cluster of one node, which is its own head and has no port.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._base import cgroups, gpus, limits, machine
from raylite._base.calls import call
from raylite._base.memory import STORE_SHARE, MemoryGauge
from raylite._base.sessions import Session, prune_sessions
from raylite._core.cluster.cluster import HEAD_KEY
from raylite._core.node.loop import Loop
from raylite._core.node.outbox import Outbox
from raylite._core.node.server import Server
from raylite._core.node.syscalls import memfd_create
from raylite._core.scheduler.records import Job, Member, Process
from raylite._core.store.store import Store
from raylite._core.wire.channel import BOARD_BYTES, CHANNEL_BYTES, PROTOCOL_VERSION, Board, Channel
from raylite._daemon.head.head import Head, restore_head
from raylite._daemon.head.journal import Journal
from raylite._daemon.member.agent import Agent
from raylite._daemon.observe.event_history import EventHistory
from raylite._daemon.observe.reports import Reports
from raylite._daemon.observe.shortages import own_holders
from raylite._daemon.observe.stalls import Stalls
from raylite._daemon.observe.state_queries import Inquiries
from raylite._daemon.observe.telemetry import Telemetry
from raylite._daemon.observe.traces import Traces
from raylite._daemon.observe.unread_errors import UnreadErrors
from raylite._daemon.pacing import Pacer, until_beat
from raylite._daemon.requests import Requests
from raylite._daemon.store.disk import Disk
from raylite._daemon.store.errors import StoreErrors
from raylite._daemon.store.transfers import Transfers
from raylite._daemon.threads import Threads
from raylite._daemon.workers.disconnect import disconnect_garbled
from raylite._daemon.workers.drivers import Drivers
from raylite._daemon.workers.erasure import Erasure
from raylite._daemon.workers.exits import EXIT_GRACE_S
from raylite._daemon.workers.fork_servers import ForkServers
from raylite._daemon.workers.links import Link
from raylite._daemon.workers.memory_monitor import MemoryMonitor
from raylite._daemon.workers.output import Output
from raylite._daemon.workers.processes import Workers
from raylite._protocol import control
from raylite._protocol.constraints import NODE_ID_LABEL

if TYPE_CHECKING:
    from raylite._daemon.member.hand_over import HandOver
    from raylite._daemon.member.membership import Membership

_LINEAGE_BYTES = 256 << 20
_HISTORY_SIZE = 50_000
_BYTES_PER_REMEMBERED_TASK = 32 << 10  # Of the machine's memory; a task takes about 100.
_LAST_TURN_S = 0.01  # In which a client that asked for the node's drain gets its answer.
_SMALLEST_STORE_BYTES = 16 << 20
_HOUSEKEEPING_S = 0.5
_TRIM_AFTER_S = 5.0
_STOP_S = 3 * EXIT_GRACE_S  # Longer than any worker may take, unless the kernel cannot end it.


class Node:
    def __init__(self, session: Session, config: dict[str, Any], starter: socket.socket) -> None:
        """`starter` leads to the process that started the daemon, its first client."""
        self.session = session
        self.config = config
        self.node_id = os.urandom(28).hex()
        self.is_stopping = self.must_rejoin = False
        self.loop = Loop()
        self.output = Output(self, Threads(self.loop, 1))
        self.threads = Threads(self.loop, 2)
        self.workers = Workers(self)
        self.fork_servers = ForkServers(self)
        self.unread_errors = UnreadErrors(self)
        self._hand_over: HandOver | None = None
        self._starter: socket.socket | None = starter
        self._key = max(int.from_bytes(os.urandom(4), "little"), HEAD_KEY + 1)

        self.membership: Membership | None = None
        self.role = "head" if config["cluster"] is None else config["cluster"]["role"]
        if self.role != "driver" and not config["local_mode"]:
            self.fork_servers.prepare(config["uses_numpy"])
        if config["cluster"] is not None:
            from raylite._daemon.member import membership

            self.membership = membership.Membership(self, self._key, config["cluster"])
        self.ip: str = config["ip"] if self.membership is None else self.membership.ip

        gauge = MemoryGauge()
        self._make_core(_resources(config, gauge, self.ip, self.role == "head"))
        history_size = config["task_history"]
        if history_size is None:
            history_size = min(_HISTORY_SIZE, gauge.limit_bytes() // _BYTES_PER_REMEMBERED_TASK)
        self.scheduler.tasks.history.reserve(history_size)
        self.history = EventHistory(self, history_size // 4)
        self.reports = Reports(self)
        self.traces = Traces(self)
        self.inquiries = Inquiries(self)
        self.stack_listeners: set[Callable[[Process, Any], None]] = set()
        self.telemetry = Telemetry(self)
        self.erasure = Erasure(self)
        self.drivers = Drivers(self)
        self.memory = MemoryMonitor(self, gauge, config["memory_threshold"])
        self._stalls = Stalls(self)
        self._allocation_count = 0
        self._last_allocated_at = 0.0

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self.loop.on_signal(number, partial(self.stop, f"it got {number.name}"))
        self.loop.on_signal(signal.SIGCHLD, self.fork_servers.reap)
        self.loop.later(0, self.fork_servers.reap)
        self.loop.later(_HOUSEKEEPING_S, self._keep_house)
        longest_tick_s = _HOUSEKEEPING_S if self.head is None else self.head.longest_tick_s
        Pacer(self.loop, self.server, self._tick, longest_tick_s)
        self.threads.run(partial(prune_sessions, os.path.dirname(session.path)))
        if self.membership is None:
            self.agent.head_found(self._key)
        else:
            self.membership.start(self._fail_to_join)

    def _make_core(self, resources: dict[str, float]) -> None:
        store_bytes = int(resources["object_store_memory"])
        self._arena_fd = _shared_memory("raylite-store", store_bytes)
        self._board_fd = _shared_memory("raylite-board", BOARD_BYTES)
        self._doorbell_fd = call(os.eventfd, 0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        spill = self.session.spill
        self.disk = Disk(self.loop, self.threads, self._arena_fd, spill, self.report_failure)
        self.store = Store(store_bytes, self.disk)
        self.store_errors = StoreErrors(self)
        # The store is never mapped whole. Small values and lineage are in the daemon's own heap.
        heap_bytes = machine.address_space_bytes() // 8
        inline_bytes = min(store_bytes // 4, heap_bytes)
        self.outbox = Outbox(self.workers, self.store, inline_bytes, self.unread_errors.report)
        self.transfers = Transfers(self)
        facts = {
            "node_id": self.node_id,
            "role": self.role,
            "name": self.config["name"],
            "hostname": socket.gethostname(),
            "ip": self.ip,
            "port": 0 if self.membership is None else self.membership.port,
            "labels": {
                machine.ARCH_LABEL: machine.architecture(),
                **self.config["labels"],
                NODE_ID_LABEL: self.node_id,
            },
            "resources": resources,
            "started_at": time.time(),
            "is_onlooker": "is_onlooker" in (self.config["cluster"] or ()),
        }
        lineage_bytes = min(max(_LINEAGE_BYTES, store_bytes // 2), heap_bytes)
        self.agent = Agent(self._key, facts, lineage_bytes, self.outbox, self.transfers, self)
        self.agent.bus.handlers.update(self.transfers.handlers())
        self.agent.bus.handlers["prepare_runtime_env"] = self.workers.prepare
        self.scheduler = self.agent.scheduler
        self.head: Head | None = None
        if self.membership is None:
            self.head = Head(self.agent, Journal(), float("inf"))
        elif self.role == "head":
            timeout_s = self.config["cluster"]["node_timeout_s"]
            self.head = restore_head(self.agent, self.membership.journal, timeout_s)
        quota = cgroups.cpu_quota()
        self._has_spare_cpu = quota is None or quota >= len(os.sched_getaffinity(0))
        self.server = Server(
            self.loop,
            Board(self._board_fd, self._doorbell_fd),
            self.outbox,
            self.agent.cluster,
            self._arena_fd,
            self._has_spare_cpu,
            Requests(self),
            self.store_errors,
            partial(disconnect_garbled, self),
        )

    def link(self, process: Process, sock: socket.socket) -> Link:
        """Give a process a channel. It learns of that through `welcome`."""
        fds = [_shared_memory("raylite-channel", CHANNEL_BYTES)]
        try:
            fds.append(call(os.eventfd, 0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
            peer = self.server.connect(process, Channel(fds[0], True), fds[1])
        except OSError:
            control.close_all(fds)
            raise
        return Link(self, peer, sock, *fds)

    def welcome(self, link: Link, layout: dict[str, Any] | None = None) -> None:
        facts = {
            "protocol": PROTOCOL_VERSION,
            "python": "{}.{}".format(*sys.version_info),
            "pid": os.getpid(),
            "session": self.session.path,
            "node_id": self.node_id,
            "key": self._key,
            "ip": self.ip,
            "address": None if self.membership is None else self.membership.head_name,
            "dashboard_url": self.telemetry.dashboard_url,
            "store_bytes": self.store.capacity_bytes,
            "may_spin": self._has_spare_cpu,  # At full length.
            "number": link.peer.process.number,
            "slot": link.peer.slot,
            "layout": layout,  # Of a worker's runtime_env.
        }
        link.welcome(facts, self._board_fd, self._doorbell_fd, self._arena_fd)

    def report(self, job: Job | None, text: str, kind: str = "notice") -> None:
        self.history.problems.append(self.history.problem(kind, job, text))
        self.reports.report(job, text)

    def report_failure(self, action: str, error: Exception) -> None:
        self.reports.report_failure(action, error)

    # The agent's surroundings.

    def send(self, key: int, messages: list[tuple[Any, ...]]) -> None:
        if self.membership is not None:
            self.membership.network.send(key, messages)

    def joined(self) -> None:
        self.erasure.catch_up()
        starter, self._starter = self._starter, None
        if starter is not None:
            if self.membership is not None and self.role != "driver":
                self.membership.record(self.node_id)
            self.drivers.admit(starter, owns_node=not self.config["is_standalone"])

    def member_died(self, member: Member) -> None:
        if self.membership is not None:
            self.membership.network.drop(member.key)
        self.transfers.member_died(member)
        self.reports.forget(member)
        self.inquiries.member_died(member)
        self.history.member_died(member)
        is_news = member.facts and member.facts["role"] != "driver" and self._starter is None
        if is_news and member.successor is None:
            self.report(None, f"The {member} is dead: {member.reason}.", "node")

    def left(self, reason: str, was_drained: bool) -> None:
        self.must_rejoin |= self.role == "node" and not (was_drained or self.is_stopping)
        if was_drained:
            self.agent.drain.finish()
            self.stop(reason, _LAST_TURN_S)
        else:
            self.stop(f"the head has declared it dead: {reason}")

    def has_drivers(self) -> bool:
        return bool(self.drivers.programs())

    # Its end.

    def owner_gone(self) -> None:
        """The driver that started this node has gone. Others may still hold what it made."""
        if self.role == "driver":
            from raylite._daemon.member.hand_over import HandOver

            self._hand_over = HandOver(self)
        else:
            self.stop("its driver has gone")

    def stop(self, reason: str, delay_s: float = 0) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self.output.log(f"Stopping, because {reason}.")
            self.loop.later(delay_s, partial(self._wind_down, reason))

    def _fail_to_join(self, problem: str) -> None:
        if self._starter is not None:
            with suppress(OSError):
                control.send(self._starter, ("refused", problem))
        self.stop(f"it could not join. {problem}")

    def _wind_down(self, reason: str) -> None:
        if self._hand_over is not None:
            self._hand_over.publish_stake()
        self.reports.tell_owner("stopping", reason)
        self.telemetry.hand_over()
        # The links close first. To other nodes, all that runs here is lost with the node, and so
        # is retried or restarted; what the end of its workers would tell them is not true.
        if self.membership is not None:
            if self.head is None:
                self.agent.ask_head(None, "leave", f"it was stopped, because {reason}", 0, True)
                self.agent.bus.flush()
            else:
                self.head.close()
            self.membership.close()
        self.drivers.close()
        self.loop.later(_STOP_S, self.loop.stop)
        self.workers.end_all(self.loop.stop)

    def _tick(self, elapsed_s: float) -> bool:
        self.agent.tick()
        if self.head is not None:
            self.head.tick(elapsed_s)
        return self.agent.me.is_draining or (self.head is not None and self.head.is_pressed())

    def run(self) -> None:
        try:
            self.loop.run(self.server)
        finally:
            self.workers.kill_all()
            if self.workers.setups is not None:
                self.workers.setups.close()
            self.telemetry.close()
            self.fork_servers.close()
            self.output.finish()

    def _keep_house(self) -> None:
        now = time.monotonic()
        self.reports.tell_owner("alive")
        self._stalls.check(now)
        self.history.retire_stalls(now)
        if self.membership is not None:
            self.agent.me.holders = [tuple(holder) for holder in own_holders(self.agent)]
            self.agent.me.store_bytes = self.store.used_bytes
        self.output.flush_stale_lines()
        self.fork_servers.retire_unused()
        if self.workers.setups is not None:
            self.workers.setups.keep_house(now)
        if self._allocation_count != self.store.allocation_count:
            self._allocation_count, self._last_allocated_at = self.store.allocation_count, now
        elif now - self._last_allocated_at > _TRIM_AFTER_S:
            self.store.trim()
        self.loop.later(until_beat(_HOUSEKEEPING_S), self._keep_house)


def _resources(
    config: dict[str, Any], gauge: MemoryGauge, ip: str, is_head: bool
) -> dict[str, float]:
    def given_or(name: str, detect: Callable[[], int]) -> float:
        return float(detect() if config[name] is None else config[name])

    available = gauge.available_bytes()
    share = limits.fit_file_size(int(available * STORE_SHARE))
    store_bytes = given_or("store_bytes", lambda: max(share, _SMALLEST_STORE_BYTES))
    return {
        "CPU": given_or("cpu_count", cgroups.default_cpu_count),
        "GPU": given_or("gpu_count", gpus.detect_gpu_count),
        "memory": given_or("memory_bytes", lambda: max(available - int(store_bytes), 0)),
        "object_store_memory": store_bytes,
        f"node:{ip}": 1.0,
        "node:__internal_head__": float(is_head),
        **config["resources"],
    }


def _shared_memory(name: str, size: int) -> int:
    """Return a sparse file in memory. It does not count against /dev/shm."""
    fd = memfd_create(name)
    try:
        call(os.ftruncate, fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd
