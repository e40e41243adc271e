"""Where a process keeps its metrics: an array of doubles in memory that its daemon can read.

Recording sends nothing, and what was recorded survives a kill. The daemon is told only where
each new series lies.
"""

from __future__ import annotations

import mmap
import os
import socket
import threading
import warnings

from raylite._base.syscalls import memfd_create
from raylite._core.client.client import Client
from raylite._protocol import control, requests
from raylite._protocol.metrics import (
    MAX_SERIES,
    OVERFLOW,
    SLOT_BYTES,
    UNSET,
    Family,
    Tags,
    too_many_series,
)

_ORDINARY_SLOTS = 1 << 14  # The rest are for overflow series.
_SLOTS = 1 << 15


class MetricsBuffer:
    def __init__(self, client: Client, sock: socket.socket) -> None:
        self.client = client
        self.lock = threading.RLock()
        self._slots: dict[Family, dict[Tags, int]] = {}
        self._used = 0
        fd = memfd_create("raylite-metrics")
        try:
            os.ftruncate(fd, _SLOTS * SLOT_BYTES)
            memory = mmap.mmap(fd, _SLOTS * SLOT_BYTES)
            control.send(sock, ("metrics",), [fd])
        finally:
            os.close(fd)
        self.values = memoryview(memory).cast("d")
        if not self.client.request(requests.OpenMetrics()):
            warn_unrecorded("the daemon is out of file descriptors", "No metric of this process")

    def slot_for(self, family: Family, tags: Tags) -> int | None:
        with self.lock:
            slots = self._slots.get(family, {})
            if tags not in slots and (len(slots) >= MAX_SERIES or self._used >= _ORDINARY_SLOTS):
                tags = OVERFLOW
                if tags not in slots:
                    warnings.warn(too_many_series(family.name), stacklevel=5)
            if tags not in slots:
                if self._used + family.width > _SLOTS:
                    warn_unrecorded("this process has too many metrics", "No further metric")
                    return None
                slot, self._used = self._used, self._used + family.width
                if family.kind == "gauge":
                    self.values[slot] = UNSET
                self.client.tell(requests.AddSeries(slot, family[:], tags))
                slots[tags] = slot
                self._slots[family] = slots
            return slots[tags]

    def close(self) -> None:
        """Take no lock here: after a fork, the thread that held it is gone."""
        self.values = memoryview(bytearray(self.values.nbytes)).cast("d")


def warn_unrecorded(cause: str, what: str) -> None:
    warnings.warn(f"{what} is recorded, because {cause}.", stacklevel=5)
