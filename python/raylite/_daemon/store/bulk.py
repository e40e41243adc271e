"""Copies a range of a file over a connection of its own. These calls block, on helper threads.

    source   the range's size, and its bytes
    reader   one byte, when it has written them all
    source   one byte

Without TLS the bytes never enter Python: the kernel sends straight from the store's pages. So the
copy is good only if the source kept those pages until the reader had written every byte. The
source's last byte confirms that it did.

With TLS the bytes pass through one small buffer on each side, since OpenSSL works on memory.
Mapping the store instead costs the source as much in page faults as it saves in copying, and the
reader more.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from raylite._base.calls import call

_STEP_BYTES = 1 << 20
_SENDFILE_BYTES = 1 << 30  # A 32-bit count cannot hold the size of every object.
_SIZE = struct.Struct("<Q")
_READER_PATIENCE_S = 10.0
# Longer, since the source sees no progress while the kernel's buffers drain.
_SOURCE_PATIENCE_S = 60.0
_UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM


def send(sock: socket.socket, fd: int, offset: int, size: int) -> None:
    sock.settimeout(_SOURCE_PATIENCE_S)
    sock.sendall(_SIZE.pack(size))
    end = offset + size
    if _is_plain(sock):
        while offset < end:
            count = min(end - offset, _SENDFILE_BYTES)
            step = partial(call, os.sendfile, sock.fileno(), fd, offset, count)
            offset += _when_ready(sock, select.POLLOUT, step)
    else:
        buffer = memoryview(bytearray(_STEP_BYTES))
        while offset < end:
            count = _some(call(os.preadv, fd, [buffer[: end - offset]], offset))
            sock.sendall(buffer[:count])
            offset += count
    _some(len(sock.recv(1)))
    sock.sendall(b".")


def receive(sock: socket.socket, fd: int, offset: int, size: int) -> None:
    sock.settimeout(_READER_PATIENCE_S)
    buffer = memoryview(bytearray(_STEP_BYTES))
    if _fill(sock, buffer[: _SIZE.size]) != _SIZE.pack(size):
        raise ConnectionError("the source's copy has another size")
    end = offset + size
    if _is_plain(sock) and hasattr(os, "splice"):  # A build of Python may lack os.splice.
        offset = _splice(sock, fd, offset, end)
    while offset < end:
        offset = _write(fd, _fill(sock, buffer[: end - offset]), offset)
    sock.sendall(b".")
    _fill(sock, buffer[:1])


def interrupt(sock: socket.socket) -> None:
    """Make another thread's `send` or `receive` fail now."""
    with suppress(OSError):
        # SSLSocket.shutdown is not safe while another thread uses the socket.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _splice(sock: socket.socket, fd: int, offset: int, end: int) -> int:
    """Receive with one copy instead of two, as far as the kernel can. Return the offset reached."""
    out_of_pipe, into_pipe = call(os.pipe)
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
    finally:
        os.close(out_of_pipe)
        os.close(into_pipe)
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
