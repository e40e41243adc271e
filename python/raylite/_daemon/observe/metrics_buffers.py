"""Reads the metrics of this node's processes, and sends the head what has changed.

Changes are sent every few seconds, when a process ends, and when a client reads the metrics.
"""

from __future__ import annotations

import math
import os
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Member, Process
from raylite._daemon.member.head_client import HeadClient
from raylite._protocol import messages
from raylite._protocol.metrics import SLOT_BYTES, UNSET, Family, Tags
from raylite._protocol.specs import MetricFamily

_EVERY_S = 5.0
_OWED_BUFFERS = 1000


class _Buffer:
    def __init__(self, fd: int, number: int) -> None:
        self.number = number
        self.series: list[tuple[int, Family, Tags]] = []
        self.slot_count = 0
        self.sent = b""
        self.sent_to: Member | None = None
        self._fd: int | None = fd
        self._last = b""

    def read(self) -> bytes:
        size = self.slot_count * SLOT_BYTES
        return self._last if self._fd is None else os.pread(self._fd, size, 0)

    def freeze(self) -> None:
        assert self._fd is not None
        self._last = self.read()
        os.close(self._fd)
        self._fd = None

    def changes(self, data: bytes, is_over: bool) -> list[tuple[Any, Tags, list[float]]]:
        """Return increments, and the levels of gauges."""
        new, old = array("d", data), array("d", self.sent.ljust(len(data), b"\0"))
        changes = []
        for slot, family, tags in self.series:
            end = slot + family.width
            if family.kind == "gauge":
                is_known = slot * SLOT_BYTES < len(self.sent) and new[slot] == old[slot]
                if new[slot] != UNSET and (is_over or not is_known):
                    changes.append((tuple(family), tags, [new[slot]]))
            elif new[slot:end] != old[slot:end]:
                changes.append((tuple(family), tags, [new[i] - old[i] for i in range(slot, end)]))
        return changes

    def forget_levels(self) -> None:
        sent = array("d", self.sent)
        for slot, family, _ in self.series:
            if family.kind == "gauge" and slot < len(sent):
                sent[slot] = math.nan
        self.sent = sent.tobytes()


class MetricsBuffers:
    def __init__(self, loop: Loop, head: HeadClient, is_cut_off: Callable[[], bool]) -> None:
        self._loop = loop
        self._head = head
        self._is_cut_off = is_cut_off
        self._buffers: dict[Process, _Buffer] = {}
        # The unsent buffers of processes that ended while there was no head.
        self._owed: list[_Buffer] = []
        self._is_ticking = False

    def open(self, process: Process, fd: int) -> None:
        self.close(process)
        self._buffers[process] = _Buffer(fd, process.number)
        if not self._is_ticking:
            self._is_ticking = True
            self._wait()

    def add_series(self, process: Process, slot: int, family: MetricFamily, tags: Tags) -> None:
        if (buffer := self._buffers.get(process)) is not None:
            buffer.series.append((slot, Family(*family), tags))
            buffer.slot_count = max(buffer.slot_count, slot + Family(*family).width)

    def close(self, process: Process) -> None:
        if (buffer := self._buffers.pop(process, None)) is not None:
            buffer.freeze()
            if not self._send(buffer, True):
                self._owed = [*self._owed[-_OWED_BUFFERS:], buffer]

    def send(self, done: Callable[[], None]) -> None:
        """Send all changes, one process's in each turn of the loop."""
        self._owed = [buffer for buffer in self._owed if not self._send(buffer, True)]
        self._send_next(list(self._buffers), done)

    def send_at_once(self) -> None:
        for buffer in self._buffers.values():
            self._send(buffer, False)

    def _send_next(self, processes: list[Process], done: Callable[[], None]) -> None:
        if not processes:
            done()
            return
        if (buffer := self._buffers.get(processes.pop())) is not None:
            self._send(buffer, False)
        self._loop.later(0, partial(self._send_next, processes, done))

    def _wait(self) -> None:
        self._is_ticking = bool(self._buffers or self._owed)
        if self._is_ticking:
            self._loop.later(_EVERY_S, partial(self.send, self._wait))

    def _send(self, buffer: _Buffer, is_over: bool) -> bool:
        head, data = self._head.head, buffer.read()
        if buffer.sent_to is not head:  # A new head counts from zero, but needs the levels.
            buffer.forget_levels()
            buffer.sent_to = head
        if data == buffer.sent and not is_over:
            return True
        if self._is_cut_off():  # The head may have died, and would take the increments with it.
            return False
        changes = buffer.changes(data, is_over)
        if not self._head.tell(messages.MetricsChanged(buffer.number, changes, is_over)):
            return False
        buffer.sent = data
        return True
