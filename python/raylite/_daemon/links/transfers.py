"""Moves the bytes of stored objects between nodes, straight from one store to another.

A large object gets a connection and a thread of its own, so that its bytes cannot delay heartbeats.
A small object crosses the message bus in one chunk. So does a large object, chunk by chunk, for as
long as its source cannot be dialled.

When a connection breaks, the reader keeps the bytes that are known to be good, and asks for the
rest. It dials again at once if the connection brought any. Otherwise it pauses its dialling of that
source, for longer each time, and goes on in chunks meanwhile.
"""

from __future__ import annotations

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from raylite._base.calls import call
from raylite._core.cluster.cluster import Cluster
from raylite._core.node.loop import Loop
from raylite._core.scheduler.objects import error_value
from raylite._core.scheduler.records import Member, Process, Record
from raylite._core.store.store import Blob, Store
from raylite._daemon.links.peers import Peers
from raylite._daemon.observe.reports import Reports
from raylite._daemon.store import bulk
from raylite._daemon.store.disk import Disk
from raylite._daemon.store.errors import StoreErrors
from raylite._daemon.threads import Threads
from raylite._protocol import messages
from raylite._protocol.greetings import Fetch

_T = TypeVar("_T")
Done = Callable[["Blob | None", bytes | None], None]

_CHUNK_BYTES = 1 << 20
_ACTIVE_LARGE, _ACTIVE_SMALL = 4, 32
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 30.0


class _Transfer:
    def __init__(self, object_id: bytes, source: Member, size: int, done: Done) -> None:
        self.object_id = object_id
        self.source = source
        self.size = size
        self.done = done
        self.is_large = size > _CHUNK_BYTES
        self.blob: Blob
        self.received = 0
        self.dialled_at = 0.0


class Transfers:
    def __init__(
        self,
        loop: Loop,
        threads: Threads,
        peers: Peers,
        cluster: Cluster,
        store: Store,
        disk: Disk,
        errors: StoreErrors,
        reports: Reports,
    ) -> None:
        self._loop = loop
        self._threads = threads
        self._peers = peers
        self._store = store
        self._disk = disk
        self._errors = errors
        self._reports = reports
        self._bus = cluster.bus
        self._objects = cluster.scheduler.objects
        self.sent_bytes = 0
        self._waiting: dict[bool, deque[_Transfer]] = {False: deque(), True: deque()}
        self._room = {False: _ACTIVE_SMALL, True: _ACTIVE_LARGE}
        # The transfers that await a chunk, by object id.
        self._chunked: dict[bytes, _Transfer] = {}
        # Each open connection, with the other node's key.
        self._sockets: dict[socket.socket, int] = {}
        # By node key, after a connection that brought nothing: when the pause ends, and its length.
        self._pauses: dict[int, tuple[float, float]] = {}
        self._bus.on(messages.ReadChunk, self._read)
        self._bus.on(messages.Chunk, self._chunk)

    def copy(self, object_id: bytes, source: Member, size: int, done: Done) -> None:
        """Copy an object from `source` into this node's store.

        `done` gets a sealed blob, or an error value, or neither if the source has no copy.
        """
        transfer = _Transfer(object_id, source, size, done)
        self._waiting[transfer.is_large].append(transfer)
        self._start_next(transfer.is_large)

    def member_died(self, member: Member) -> None:
        for transfer in [each for each in self._chunked.values() if each.source is member]:
            self._chunk(member, transfer.object_id, None)
        for sock, key in self._sockets.items():
            if key == member.key:
                bulk.interrupt(sock)
        self._pauses.pop(member.key, None)

    def unreadable(self, record: Record) -> bytes:
        message = (
            f"Object {record.hex()} is lost: its only copy, on the {self._bus.me}, cannot "
            "be read from disk. That node's log says why."
        )
        return error_value("ObjectLostError", message, {"object_id": record.hex()})

    # The reader's side.

    def _start_next(self, is_large: bool) -> None:
        if self._waiting[is_large] and self._room[is_large]:
            self._room[is_large] -= 1
            transfer = self._waiting[is_large].popleft()
            self._store.allocate(transfer.size, partial(self._allocated, transfer))

    def _allocated(self, transfer: _Transfer, blob: Blob | None, error: Exception | None) -> None:
        if blob is None:
            assert error is not None
            self._finish(transfer, None, self._errors.full(transfer.size, error))
            return
        transfer.blob = blob
        self._advance(transfer)

    def _advance(self, transfer: _Transfer) -> None:
        if transfer.received == transfer.size:
            self._store.seal(transfer.blob)
            self._finish(transfer, transfer.blob, None)
        elif not transfer.source.is_alive:
            self._abandon(transfer, None)
        elif not self._dial(transfer):
            self._chunked[transfer.object_id] = transfer
            request = messages.ReadChunk(transfer.object_id, transfer.size, transfer.received)
            self._bus.send(transfer.source, request)

    def _dial(self, transfer: _Transfer) -> bool:
        key = transfer.source.key
        address = self._peers.address_of(key)
        if (
            transfer.size - transfer.received <= _CHUNK_BYTES
            or address is None
            or not self._peers.network.is_connected(key)
            or time.monotonic() < self._pauses.get(key, (0, 0))[0]
        ):
            return False
        transfer.dialled_at = time.monotonic()
        wanted = Fetch(transfer.object_id, transfer.received)
        self._threads.run_alone(
            lambda: self._peers.endpoint.dial(address, key, wanted)[0],
            partial(self._dialled, transfer),
        )
        return True

    def _dialled(
        self, transfer: _Transfer, sock: socket.socket | None, error: Exception | None
    ) -> None:
        progress = bulk.Progress()

        def finish(_: None, error: Exception | None) -> None:
            self._close(sock)
            transfer.received += progress.count
            if progress.count:
                self._pauses.pop(transfer.source.key, None)
            elif transfer.source.is_alive:
                self._pause_dialling(transfer)
            if error is not None and transfer.source.is_alive:
                self._reports.log(
                    f"A connection for object {transfer.object_id.hex()} from the "
                    f"{transfer.source} has failed. The copy goes on at byte {transfer.received} "
                    f"of {transfer.size}{'' if progress.count else ', in chunks for now'}: {error}"
                )
            self._advance(transfer)

        if sock is None:
            finish(None, error)
        else:
            self._sockets[sock] = transfer.source.key
            job = partial(
                self._stream, bulk.receive, sock, transfer.received, progress, transfer.blob
            )
            self._threads.run_alone(job, finish)

    def _pause_dialling(self, transfer: _Transfer) -> None:
        """A dial that hangs holds up its transfer, so most of the time is left to chunks."""
        now, key = time.monotonic(), transfer.source.key
        doubled_s = 2 * self._pauses.get(key, (0, 0))[1]
        pause_s = max(_SHORTEST_PAUSE_S, doubled_s, 3 * (now - transfer.dialled_at))
        pause_s = min(pause_s, _LONGEST_PAUSE_S)
        self._pauses[key] = now + pause_s, pause_s

    def _stream(
        self,
        move: Callable[..., None],
        sock: socket.socket,
        start: int,
        progress: bulk.Progress,
        blob: Blob,
    ) -> None:
        with self._disk.opened(blob) as (fd, offset):
            move(sock, fd, offset + start, blob.size - start, progress)

    def _close(self, sock: socket.socket | None) -> None:
        if sock is not None:
            del self._sockets[sock]
            sock.close()

    def _chunk(self, _: Member, object_id: bytes, data: bytes | None) -> None:
        transfer = self._chunked.pop(object_id)
        if data is None:
            self._abandon(transfer, None)
            return

        def write() -> None:
            with self._disk.opened(transfer.blob) as (fd, offset):
                transfer.received += call(os.pwrite, fd, data, offset + transfer.received)

        def written(_: None, error: Exception | None) -> None:
            if error is None:
                self._advance(transfer)
            else:
                self._abandon(transfer, self._errors.full(transfer.size, error))

        self._threads.run(write, written)

    def _abandon(self, transfer: _Transfer, error: bytes | None) -> None:
        self._store.discard(transfer.blob)
        self._store.unpin(transfer.blob)
        self._finish(transfer, None, error)

    def _finish(self, transfer: _Transfer, blob: Blob | None, error: bytes | None) -> None:
        self._room[transfer.is_large] += 1
        self._loop.later(0, partial(self._start_next, transfer.is_large))
        transfer.done(blob, error)

    # The source's side.

    def serve(self, sock: socket.socket, key: int, object_id: bytes, start: int) -> None:
        progress = bulk.Progress()

        def finish(_: None) -> None:
            self.sent_bytes += progress.count
            self._close(sock)

        self._sockets[sock] = key
        job = partial(self._stream, bulk.send, sock, start, progress)
        self._with_copy(object_id, job, finish, self._threads.run_alone)

    def _read(self, reader: Member, object_id: bytes, size: int, start: int) -> None:
        def read(blob: Blob) -> bytes | None:
            with self._disk.opened(blob) as (fd, offset):
                count = min(size - start, _CHUNK_BYTES)
                data = call(os.pread, fd, count, offset + start) if blob.size == size else None
                return data or None

        def reply(data: bytes | None) -> None:
            self.sent_bytes += len(data or b"")
            self._bus.send(reader, messages.Chunk(object_id, data))

        self._with_copy(object_id, read, reply, self._threads.run)

    def _with_copy(
        self,
        object_id: bytes,
        job: Callable[[Blob], _T],
        done: Callable[[_T | None], None],
        run: Callable[..., None],
    ) -> None:
        """Run a job on this node's copy, referenced and pinned meanwhile.

        `done` gets None if this node has no copy.
        """
        objects, store = self._objects, self._store
        record = objects.lookup(object_id)
        if record is None or record.blob is None:
            done(None)
            return
        blob, holder = record.blob, Process(0)
        objects.add_reference(holder, record)
        store.pin(blob)

        def finish(result: _T | None, _: Exception | None) -> None:
            store.unpin(blob)
            objects.remove_reference(holder, record)
            done(result)

        def restored(error: Exception | None) -> None:
            if error is None:
                run(partial(job, blob), finish)
            else:
                self._reports.log(f"Could not read object {object_id.hex()} back: {error}")
                self._reports.failure("read an object back from disk", error)
                finish(None, error)

        store.restore(blob, restored)
