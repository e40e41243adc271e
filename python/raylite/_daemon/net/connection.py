"""One authenticated TCP connection between two daemons, carrying frames, on the event loop."""

from __future__ import annotations

import socket
import struct
from collections import deque
from collections.abc import Callable

from raylite._core.node.loop import Loop

# The size of the payload, the keys of its source and target, a round, a sequence number, and the
# last sequence number that the source has had from the target. network.py says what they mean.
HEADER = struct.Struct("<IIIIQQ")
PAYLOAD_LIMIT_BYTES = 1 << 30

OnFrame = Callable[["Connection", int, int, int, int, int, bytes], None]

_WRITE_BYTES = 1 << 20
_scratch = memoryview(bytearray(1 << 20))


class Connection:
    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        key: int,
        on_frame: OnFrame,
        on_close: Callable[[Connection], None],
    ) -> None:
        self.key = key  # The key of the node at the other end.
        self.has_news = True  # Bytes have come since `Network` last cleared this flag.
        self.silent_ticks = self.lively_ticks = 0
        self.unsent_bytes = 0
        self.is_open = True
        # What was malformed, if that is why the connection was closed.
        self.problem: str | None = None
        self._loop = loop
        self._socket = sock
        self._fd = sock.fileno()
        self._on_frame = on_frame
        self._on_close = on_close
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop.watch(self._fd, self._on_event)
        self._would_block: tuple[type[OSError], ...] = (BlockingIOError,)
        if hasattr(sock, "cipher"):
            import ssl  # Imported here, so that a Python without ssl can still use plain links.

            self._would_block = ssl.SSLWantReadError, ssl.SSLWantWriteError
            loop.later(0, self._on_event)  # TLS may have read ahead during the handshake.

    def send(
        self, source: int, target: int, round: int, sequence: int, ack: int, payload: bytes
    ) -> None:
        if not self.is_open:
            return
        data = HEADER.pack(len(payload), source, target, round, sequence, ack) + payload
        count = 0 if self._unsent else self._write(data[:_WRITE_BYTES])
        if count < len(data) and self.is_open:
            if not self._unsent:
                self._loop.watch(self._fd, self._on_event, writable=True)
            self._unsent.append(memoryview(data)[count:])
            self.unsent_bytes += len(data) - count

    def close(self, problem: str | None = None) -> None:
        if self.is_open:
            self.is_open, self.problem = False, problem
            self._loop.unwatch(self._fd)
            self._socket.close()
            self._unsent.clear()
            self._on_close(self)

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return self._socket.send(data)
        except self._would_block:
            return 0
        except OSError:
            self.close()
            return 0

    def _on_event(self) -> None:
        while self._unsent and (count := self._write(self._unsent[0][:_WRITE_BYTES])):
            self.unsent_bytes -= count
            self._unsent[0] = self._unsent[0][count:]
            if not self._unsent[0]:
                self._unsent.popleft()
            if not self._unsent:
                self._loop.watch(self._fd, self._on_event)
        if not self.is_open:
            return
        try:
            count = self._socket.recv_into(_scratch)
        except self._would_block:
            return
        except OSError:
            count = 0
        if not count:
            self.close()
            return
        self.has_news = True
        self._received += _scratch[:count]
        self._parse()

    def _parse(self) -> None:
        received, start = self._received, 0
        while len(received) - start >= HEADER.size and self.is_open:
            size, source, target, round, sequence, ack = HEADER.unpack_from(received, start)
            end = start + HEADER.size + size
            if size > PAYLOAD_LIMIT_BYTES:
                self.close(f"Malformed frame: its size is {size}.")
            elif end <= len(received):
                payload, start = bytes(received[end - size : end]), end
                self._on_frame(self, source, target, round, sequence, ack, payload)
            else:
                break
        del received[:start]
