"""Copies a range of a file over a connection of its own. These calls block, on helper threads.

    source   the range's size
and for each piece of the range:
    source   the piece's bytes
    reader   one byte, when it has written the piece
    source   how many of the range's bytes it confirms

Without TLS the bytes never enter Python: the kernel sends straight from the store's pages. So a
piece is good only if the source kept those pages until the reader had written it. The source
confirms the pieces whose answers it has read, and waits for answers only after the last piece. If
the connection breaks, the reader may keep what has been confirmed.

With TLS the bytes pass through one small buffer on each side, since OpenSSL works on memory.
Mapping the store instead costs the source as much in page faults as it saves in copying, and the
reader more. The range is one piece, and each byte is good as soon as it is written.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from raylite._base.calls import call

_STEP_BYTES = 1 << 20
# A break costs up to two pieces, besides what the kernels hold. Smaller ones slow a copy down.
_PIECE_BYTES = 4 << 20
_SIZE = struct.Struct("<Q")
_READER_PATIENCE_S = 10.0
# Longer, since the source sees no progress while the kernel's buffers drain.
_SOURCE_PATIENCE_S = 60.0
_UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM


class Progress:
    """How many bytes a source has sent, or a reader may keep. It is right after a failure too."""

    count = 0


def send(sock: socket.socket, fd: int, offset: int, size: int, progress: Progress) -> None:
    sock.settimeout(_SOURCE_PATIENCE_S)
    sock.sendall(_SIZE.pack(size))
    if _is_plain(sock):
        _send_pieces(sock, fd, offset, size, progress)
    else:
        buffer = memoryview(bytearray(_STEP_BYTES))
        while left := size - progress.count:
            count = _some(call(os.preadv, fd, [buffer[:left]], offset + progress.count))
            sock.sendall(buffer[:count])
            progress.count += count
        _some(len(sock.recv(1)))
    sock.sendall(_SIZE.pack(size))


def receive(sock: socket.socket, fd: int, offset: int, size: int, progress: Progress) -> None:
    sock.settimeout(_READER_PATIENCE_S)
    buffer = memoryview(bytearray(_STEP_BYTES))
    if _fill(sock, buffer[: _SIZE.size]) != _SIZE.pack(size):
        raise ConnectionError("the source's copy has another size")
    is_plain, at, end = _is_plain(sock), offset, offset + size
    with ExitStack() as cleanup:
        # A build of Python may lack os.splice.
        pipe = call(os.pipe) if is_plain and hasattr(os, "splice") else None
        for each in pipe or ():
            cleanup.callback(os.close, each)
        while at < end:
            piece_end = min(at + (_PIECE_BYTES if is_plain else _STEP_BYTES), end)
            if pipe is not None and (at := _splice(sock, pipe, fd, at, piece_end)) < piece_end:
                pipe = None
            while at < piece_end:
                at = _write(fd, _fill(sock, buffer[: piece_end - at]), at)
            if is_plain or at == end:
                sock.sendall(b".")
                (confirmed,) = _SIZE.unpack(_fill(sock, buffer[: _SIZE.size]))
                if confirmed > at - offset or (at == end and confirmed < size):
                    raise ConnectionError("the source has confirmed other bytes than it sent")
                progress.count = confirmed
            else:
                progress.count = at - offset


def interrupt(sock: socket.socket) -> None:
    """Make another thread's `send` or `receive` fail now."""
    with suppress(OSError):
        # SSLSocket.shutdown is not safe while another thread uses the socket.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _send_pieces(sock: socket.socket, fd: int, offset: int, size: int, progress: Progress) -> None:
    """Send all but the last confirmation, which may follow once this has returned."""
    confirmed = 0
    read_answers = partial(os.read, sock.fileno(), 4096)
    while progress.count < size:
        piece_end = min(progress.count + _PIECE_BYTES, size)
        while left := piece_end - progress.count:
            step = partial(call, os.sendfile, sock.fileno(), fd, offset + progress.count, left)
            progress.count += _when_ready(sock, select.POLLOUT, step)
        if piece_end < size:
            with suppress(BlockingIOError):
                confirmed += _PIECE_BYTES * _some(len(read_answers()))
            sock.sendall(_SIZE.pack(confirmed))
    while confirmed < size:
        confirmed += _PIECE_BYTES * _when_ready(sock, select.POLLIN, lambda: len(read_answers()))


def _splice(sock: socket.socket, pipe: tuple[int, int], fd: int, offset: int, end: int) -> int:
    """Receive with one copy instead of two, as far as the kernel can. Return the offset reached."""
    out_of_pipe, into_pipe = pipe
    piped = 0
    try:
        fcntl.fcntl(into_pipe, fcntl.F_SETPIPE_SZ, _STEP_BYTES)
        while offset < end:
            if not piped:
                step = partial(os.splice, sock.fileno(), into_pipe, min(end - offset, _STEP_BYTES))
                piped = _when_ready(sock, select.POLLIN, step)
            count = _some(os.splice(out_of_pipe, fd, piped, offset_dst=offset))
            offset, piped = offset + count, piped - count
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if piped:
            offset = _write(fd, memoryview(os.read(out_of_pipe, piped)), offset)
    return offset


def _is_plain(sock: socket.socket) -> bool:
    return type(sock) is socket.socket


def _when_ready(sock: socket.socket, event: int, step: Callable[[], int]) -> int:
    while True:
        with suppress(BlockingIOError):
            return _some(step())
        poller = select.poll()
        poller.register(sock, event)
        if not poller.poll(1000 * (sock.gettimeout() or 0)):
            raise TimeoutError("the other node fell silent")


def _fill(sock: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        filled += _some(sock.recv_into(buffer[filled:]))
    return buffer


def _write(fd: int, data: memoryview, offset: int) -> int:
    while data:
        count = _some(call(os.pwrite, fd, data, offset))
        data, offset = data[count:], offset + count
    return offset


def _some(count: int) -> int:
    if not count:
        raise ConnectionError("the copy was cut short")
    return count
