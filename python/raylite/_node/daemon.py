"""The daemon's process: it wires the parts of a node together, runs them, and ends them.

The daemon never unpickles, imports no user code, and does no disk I/O on its loop.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from raylite import _control
from raylite._core.node.loop import Loop
from raylite._core.node.server import Server
from raylite._core.node.syscalls import adopt_orphans
from raylite._core.scheduler.records import Job, Process
from raylite._core.store.store import Store
from raylite._core.wire.channel import BOARD_BYTES, CHANNEL_BYTES, PROTOCOL_VERSION, Board, Channel
from raylite._node.disk import Disk
from raylite._node.drivers import Drivers
from raylite._node.links import Link
from raylite._node.memory_monitor import MemoryMonitor
from raylite._node.output import Output
from raylite._node.requests import Requests
from raylite._node.stalls import Stalls
from raylite._node.store_errors import StoreErrors
from raylite._node.templates import Templates
from raylite._node.threads import Threads
from raylite._node.workers import Workers
from raylite._system import cgroups, gpus, limits
from raylite._system.limits import describe_failure, raise_descriptor_limit
from raylite._system.memory import MemoryGauge
from raylite._system.sessions import Session, prune_sessions

_STORE_SHARE = 0.3
_SMALLEST_STORE_BYTES = 16 << 20
_HOUSEKEEPING_S = 0.5
_TRIM_AFTER_S = 5.0
_STOP_S = 2.0  # For idle actors' exit handlers.


class Node:
    def __init__(self, session: Session, config: dict[str, Any]) -> None:
        self.session = session
        self.config = config
        self.node_id = os.urandom(28).hex()
        self.is_stopping = False
        self.loop = Loop()
        self.output = Output(self, Threads(self.loop, 1))
        self.workers = Workers(self)
        self.templates = Templates(self)
        self.templates.prepare(config["uses_numpy"])

        gauge = MemoryGauge()
        self.resources = _resources(config, gauge)
        store_bytes = int(self.resources["object_store_memory"])
        self._arena_fd = _shared_memory("raylite-store", store_bytes)
        self._board_fd = _shared_memory("raylite-board", BOARD_BYTES)
        self._doorbell_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        disk_threads = Threads(self.loop, 2)
        self.store = Store(
            store_bytes, Disk(self.loop, disk_threads, self._arena_fd, session.spill)
        )
        # Under a quota, time spent spinning is time that the tasks do not get.
        quota = cgroups.cpu_quota()
        self._may_spin = quota is None or quota >= len(os.sched_getaffinity(0))
        self.server = Server(
            self.loop,
            Board(self._board_fd, self._doorbell_fd),
            self.store,
            self._arena_fd,
            self.resources,
            self._may_spin,
            self.workers,
            Requests(self),
            StoreErrors(self),
        )
        self.scheduler = self.server.scheduler
        self.drivers = Drivers(self)
        self.memory = MemoryMonitor(self, gauge, config["memory_threshold"])
        self._stalls = Stalls(self)
        self._key = int.from_bytes(os.urandom(4), "little") or 1
        self._allocation_count = 0
        self._last_allocated_at = 0.0

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self.loop.on_signal(number, partial(self.stop, f"it got {number.name}"))
        self.loop.on_signal(signal.SIGCHLD, self.templates.reap)
        self.loop.later(0, self.templates.reap)
        self.loop.later(_HOUSEKEEPING_S, self._keep_house)
        disk_threads.run(partial(prune_sessions, os.path.dirname(session.path)))

    def link(self, process: Process, sock: socket.socket) -> Link:
        """Give a process a channel. It learns of that through `welcome`."""
        fds = [_shared_memory("raylite-channel", CHANNEL_BYTES)]
        try:
            fds.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
            peer = self.server.connect(process, Channel(fds[0], True), fds[1])
        except OSError:
            _control.close_all(fds)
            raise
        return Link(self, peer, sock, *fds)

    def welcome(self, link: Link) -> None:
        facts = {
            "protocol": PROTOCOL_VERSION,
            "python": "{}.{}".format(*sys.version_info),
            "pid": os.getpid(),
            "session": self.session.path,
            "node_id": self.node_id,
            "key": self._key,
            "ip": self.config["ip"],
            "store_bytes": self.store.capacity_bytes,
            "may_spin": self._may_spin,
            "number": link.peer.process.number,
            "slot": link.peer.slot,
        }
        link.welcome(facts, self._board_fd, self._doorbell_fd, self._arena_fd)

    def report(self, job: Job | None, text: str) -> None:
        """Tell a job's driver, or every driver, and keep the text in the log."""
        self.output.log(text)
        for driver in self.drivers.processes():
            if job is None or driver.job is job or job.driver is None:
                self.server.outbox.notify(driver, "report", text)

    def stop(self, reason: str) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self.output.log(f"Stopping, because {reason}.")
            self.drivers.close()
            self.loop.later(_STOP_S, self.workers.kill_all)
            self.loop.later(2 * _STOP_S, self.loop.stop)
            self.workers.end_all(self.loop.stop)

    def run(self) -> None:
        try:
            self.loop.run(self.server)
        finally:
            self.workers.kill_all()
            self.templates.close()
            self.output.finish()

    def _keep_house(self) -> None:
        now = time.monotonic()
        self._stalls.check(now)
        self.output.flush_stale_lines()
        self.templates.retire_unused()
        if self._allocation_count != self.store.allocation_count:
            self._allocation_count, self._last_allocated_at = self.store.allocation_count, now
        elif now - self._last_allocated_at > _TRIM_AFTER_S:
            self.store.trim()
        self.loop.later(_HOUSEKEEPING_S, self._keep_house)


def _resources(config: dict[str, Any], gauge: MemoryGauge) -> dict[str, float]:
    def given_or(name: str, detect: Callable[[], int]) -> float:
        return float(detect() if config[name] is None else config[name])

    available = gauge.available_bytes()
    share = limits.fit_file_size(int(available * _STORE_SHARE))
    store_bytes = given_or("store_bytes", lambda: max(share, _SMALLEST_STORE_BYTES))
    return {
        "CPU": given_or("cpu_count", cgroups.default_cpu_count),
        "GPU": given_or("gpu_count", gpus.detect_gpu_count),
        "memory": given_or("memory_bytes", lambda: max(available - int(store_bytes), 0)),
        "object_store_memory": store_bytes,
        f"node:{config['ip']}": 1.0,
        "node:__internal_head__": 1.0,
        **config["resources"],
    }


def _shared_memory(name: str, size: int) -> int:
    """Return a sparse file in memory. It does not count against /dev/shm."""
    fd = os.memfd_create(name)
    try:
        os.ftruncate(fd, size)
    except OSError as error:
        os.close(fd)
        raise OSError(error.errno, f"{error.strerror} in ftruncate({name}, {size})") from None
    return fd


def main() -> None:
    sock = _control.inherited_socket()
    (_, path, config), _ = _control.receive(sock)
    faulthandler.enable()
    os.chdir("/")
    limits.process_name = "The raylite daemon"
    raise_descriptor_limit()
    adopt_orphans()  # The workers of a template that dies.
    session = Session(path)
    code = 1
    try:
        try:
            session.lock()
            node = Node(session, config)
        except (OSError, RuntimeError, MemoryError) as error:
            text = describe_failure("start the raylite daemon", error)
            with suppress(OSError):
                _control.send(sock, ("refused", text))
            raise
        node.drivers.admit(sock, owns_node=not config["is_standalone"])
        node.loop.later(0.01, _set_title)
        node.run()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        session.remove_spill()
        os._exit(code)


def _set_title() -> None:
    from setproctitle import setproctitle

    setproctitle("raylite::daemon")
