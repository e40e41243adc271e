"""What a daemon has to tell the program that started it, after the program closes its link.

The program waits for the daemon to exit, and meanwhile reads a file in memory that the daemon
appends to. So the daemon never waits for a slow reader, and drops nothing. An entry is a notice,
as the service thread gets them, or one of these:

    ("alive",)           the daemon is still at work
    ("losses", text)     what is lost if the daemon ends now, or "" if nothing is
    ("stopping", reason)
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain

_SIZE = struct.Struct("<I")


class ShutdownLog:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._read_at = 0

    def append(self, *entry: Any) -> None:
        data = encode_plain(entry)
        with suppress(OSError):  # As under `ulimit -f`. The node's own logs have the text too.
            os.write(self.fd, _SIZE.pack(len(data)) + data)

    def new_entries(self) -> Iterator[tuple[Any, ...]]:
        while len(head := os.pread(self.fd, _SIZE.size, self._read_at)) == _SIZE.size:
            (size,) = _SIZE.unpack(head)
            data = os.pread(self.fd, size, self._read_at + _SIZE.size)
            if len(data) < size:
                return
            self._read_at += _SIZE.size + size
            yield decode_plain(data)
