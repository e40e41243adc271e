"""Moves the bytes of stored objects between nodes, straight from one store to another.

A large object gets a connection and a thread of its own, so that it cannot hold up heartbeats.
A small one, or one whose source cannot be dialled, crosses in chunks on the control channel.
"""

from __future__ import annotations

import os
import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from raylite._core.scheduler.objects import error_value
from raylite._core.scheduler.records import Process

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member, Record
    from raylite._core.store.store import Blob
    from raylite._node.daemon import Node

Done = Callable[["Blob | None", bytes | None], None]

_CHUNK_BYTES = 1 << 20
_ACTIVE_LARGE, _ACTIVE_SMALL = 4, 32
_SILENCE_S = 10.0
_SIZE = struct.Struct("<Q")


class _Transfer:
    def __init__(self, binary: bytes, source: Member, size: int, done: Done) -> None:
        self.binary = binary
        self.source = source
        self.size = size
        self.done = done
        self.is_large = size > _CHUNK_BYTES
        self.blob: Blob
        self.received = 0


class Transfers:
    def __init__(self, node: Node) -> None:
        self.sent_bytes = 0
        self._node = node
        self._waiting: dict[bool, deque[_Transfer]] = {False: deque(), True: deque()}
        self._room = {False: _ACTIVE_SMALL, True: _ACTIVE_LARGE}
        self._chunked: dict[bytes, _Transfer] = {}  # Those that await a chunk.

    def handlers(self) -> dict[str, Callable[..., None]]:
        return {"read": self._read, "chunk": self._chunk}

    def copy(self, binary: bytes, source: Member, size: int, done: Done) -> None:
        """Call back with a sealed blob; or an error value; or neither, if the source lacks it."""
        transfer = _Transfer(binary, source, size, done)
        self._waiting[transfer.is_large].append(transfer)
        self._start_next(transfer.is_large)

    def member_died(self, member: Member) -> None:
        for transfer in [each for each in self._chunked.values() if each.source is member]:
            self._chunk(member, transfer.binary, None)

    def unreadable(self, record: Record) -> bytes:
        message = (
            f"Object {record.hex()} is lost: its only copy, on the {self._node.agent.me}, cannot "
            "be read from disk. That node's log says why."
        )
        return error_value("ObjectLostError", message, {"object_id": record.hex()})

    # The reader's side.

    def _start_next(self, is_large: bool) -> None:
        if self._waiting[is_large] and self._room[is_large]:
            self._room[is_large] -= 1
            transfer = self._waiting[is_large].popleft()
            self._node.store.allocate(transfer.size, partial(self._allocated, transfer))

    def _allocated(self, transfer: _Transfer, blob: Blob | None, error: Exception | None) -> None:
        if blob is None:
            assert error is not None
            self._finish(transfer, None, self._node.store_errors.full(transfer.size, error))
            return
        transfer.blob = blob
        membership, key = self._node.membership, transfer.source.key
        assert membership is not None
        address = membership.address_of(key)
        if transfer.is_large and address is not None and membership.network.is_connected(key):
            dial = partial(membership.dial, address, key, "fetch", object=transfer.binary)
            receive = partial(self._receive, lambda: dial()[0], blob)
            self._node.threads.run_alone(receive, partial(self._received, transfer))
        else:
            self._ask_for_chunk(transfer)

    def _receive(self, dial: Callable[[], socket.socket], blob: Blob) -> None:
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        with dial() as sock, self._node.disk.opened(blob) as (fd, offset):
            sock.settimeout(_SILENCE_S)
            if sock.recv(_SIZE.size) != _SIZE.pack(blob.size):
                raise ConnectionError("the source has no such copy")
            end = offset + blob.size
            while offset < end:
                count = sock.recv_into(buffer[: end - offset])
                if not count or os.pwrite(fd, buffer[:count], offset) != count:
                    raise ConnectionError("the copy was cut short")
                offset += count

    def _received(self, transfer: _Transfer, _: None, error: Exception | None) -> None:
        transfer.received = 0 if error else transfer.size
        self._ask_for_chunk(transfer)

    def _ask_for_chunk(self, transfer: _Transfer) -> None:
        if transfer.received == transfer.size:
            self._node.store.seal(transfer.blob)
            self._finish(transfer, transfer.blob, None)
        elif not transfer.source.is_alive:
            self._abandon(transfer, None)
        else:
            self._chunked[transfer.binary] = transfer
            request = "read", transfer.binary, transfer.size, transfer.received
            self._node.agent.post.send(transfer.source, request)

    def _chunk(self, _: Member, binary: bytes, data: bytes | None) -> None:
        transfer = self._chunked.pop(binary)
        if data is None:
            self._abandon(transfer, None)
            return

        def write() -> None:
            with self._node.disk.opened(transfer.blob) as (fd, offset):
                transfer.received += os.pwrite(fd, data, offset + transfer.received)

        def written(_: None, error: Exception | None) -> None:
            if error is None:
                self._ask_for_chunk(transfer)
            else:
                self._abandon(transfer, self._node.store_errors.full(transfer.size, error))

        self._node.threads.run(write, written)

    def _abandon(self, transfer: _Transfer, error: bytes | None) -> None:
        self._node.store.discard(transfer.blob)
        self._node.store.unpin(transfer.blob)
        self._finish(transfer, None, error)

    def _finish(self, transfer: _Transfer, blob: Blob | None, error: bytes | None) -> None:
        self._room[transfer.is_large] += 1
        self._node.loop.later(0, partial(self._start_next, transfer.is_large))
        transfer.done(blob, error)

    # The source's side.

    def serve(self, sock: socket.socket, binary: bytes) -> None:
        self._with_copy(
            binary, partial(self._send, sock), lambda _: sock.close(), self._node.threads.run_alone
        )

    def _send(self, sock: socket.socket, blob: Blob) -> None:
        sock.settimeout(_SILENCE_S)
        sock.sendall(_SIZE.pack(blob.size))
        writable = select.poll()
        writable.register(sock, select.POLLOUT)
        with self._node.disk.opened(blob) as (fd, offset):
            end = offset + blob.size
            while offset < end:
                if type(sock) is not socket.socket:  # TLS has to see the bytes.
                    count = sock.send(os.pread(fd, min(end - offset, _CHUNK_BYTES), offset))
                elif writable.poll(_SILENCE_S * 1000):
                    count = os.sendfile(sock.fileno(), fd, offset, end - offset)
                else:
                    count = 0
                if not count:
                    return
                offset += count
        self.sent_bytes += blob.size
        sock.recv(1)  # The kernel sends from the store's own pages, so they must stay until then.

    def _read(self, reader: Member, binary: bytes, size: int, start: int) -> None:
        def read(blob: Blob) -> bytes | None:
            with self._node.disk.opened(blob) as (fd, offset):
                count = min(size - start, _CHUNK_BYTES)
                return os.pread(fd, count, offset + start) or None if blob.size == size else None

        def reply(data: bytes | None) -> None:
            self.sent_bytes += len(data or b"")
            self._node.agent.post.send(reader, ("chunk", binary, data))

        self._with_copy(binary, read, reply, self._node.threads.run)

    def _with_copy(
        self,
        binary: bytes,
        job: Callable[[Blob], bytes | None],
        done: Callable[[bytes | None], None],
        run: Callable[..., None],
    ) -> None:
        """Run a job on this node's copy, held and pinned. `done` gets None if there is none."""
        objects, store = self._node.scheduler.objects, self._node.store
        record = objects.lookup(binary)
        if record is None or record.blob is None:
            done(None)
            return
        blob, holder = record.blob, Process(0)
        objects.take(holder, record)
        store.pin(blob)

        def finish(result: bytes | None, _: Exception | None) -> None:
            store.unpin(blob)
            objects.give_up(holder, record)
            done(result)

        def restored(error: Exception | None) -> None:
            if error is None:
                run(partial(job, blob), finish)
            else:
                self._node.output.log(f"Could not read object {binary.hex()} back: {error}")
                finish(None, error)

        store.restore(blob, restored)
