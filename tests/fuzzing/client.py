"""Frames as a driver or a worker reads them."""

import os
import socket
import struct
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fuzzing import frames as f
from fuzzing import values
from fuzzing.frames import Step, frame, id_of, inline, located, numbered
from fuzzing.scene import ignore, memory_file
from fuzzing.target import ACCEPTED
from raylite._core.client import client, results
from raylite._core.client.execution import Callee, DependencyFailed, Executor
from raylite._core.scheduler.objects import error_value
from raylite._core.serialization.encoder import encode, encode_plain
from raylite._core.store.windows import Windows
from raylite._core.wire.channel import BOARD_BYTES, Board, Channel
from raylite._protocol import requests

TASK, DEFINITION, WANTED, OTHER = (id_of(1, serial) for serial in range(1, 5))
STORED = encode(np.arange(1000))
_ARENA_BYTES = 1 << 16
_DEPENDENCY = b"\x0e" + bytes(8)
_ARGUMENTS = b"\x09" + struct.pack("<Q", 2) + _DEPENDENCY + b"\x0c" + OTHER + encode({"k": 1})
_ERROR = error_value("RayTaskError", "no")


class _EndError(Exception):
    """It would wait for a daemon, has read an error, or is a worker that would exit."""


def _execute(arguments, *dependencies, flags=0):
    counts = struct.pack("<II", 0, len(dependencies))
    parts = (OTHER + each for each in dependencies)
    return frame(f.EXECUTE, TASK, DEFINITION, counts, inline(arguments), *parts, flags=flags)


class Client(f.StepTarget):
    """An error of a named kind, or values that lie inside their frames or the store."""

    def __init__(self):
        values.forbid_unpickling()
        self._spill = tempfile.TemporaryDirectory()
        Path(self._spill.name, "1").write_bytes(STORED)
        self._arena_fd = memory_file(_ARENA_BYTES)
        os.pwrite(self._arena_fd, STORED, 64)
        self._event_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._board = Board(memory_file(BOARD_BYTES), self._event_fd)
        self._sockets = socket.socketpair()

    def samples(self):
        places = located(f.IN_ARENA, len(STORED), 64), located(f.IN_FILE, len(STORED), 1)
        conversations = [
            *([numbered(f.REPLY, 1, each, id=WANTED)] for each in (*places, inline(encode([1])))),
            *([_execute(_ARGUMENTS, each)] for each in (*places, inline(encode({1})))),
            [_execute(_ARGUMENTS, inline(_ERROR, is_error=True))],
            [_execute(b"", inline(encode(1)), inline(_ARGUMENTS), flags=f.PACKED)],
            [frame(f.OBJECT, OTHER, inline(encode(values.ARRAYS[0])))],
            [frame(f.OBJECT, OTHER, inline(_ERROR, is_error=True))],
            [frame(kind, inline(encode_plain(("say", "hi")))) for kind in (f.ORDER, f.NOTICE)],
        ]
        return [f.pack(Step(0, each) for each in frames) for frames in conversations]

    def run(self, data):
        writer, seen = f.Writer(is_daemon=True), []
        host = SimpleNamespace(
            requests=requests,
            unpack_error=lambda _: _EndError(),
            unmappable=lambda _, error: OSError(error.strerror),
            timed_out=lambda _: _EndError(),
            still_waiting=lambda: reader.close(_EndError),
        )
        link = Channel(writer.fd, False), self._board, 0, self._sockets[0].fileno(), self._event_fd
        windows = Windows(self._arena_fd, _ARENA_BYTES, self._spill.name)
        reader = client.Client(*link, False, host, node=f.KEY, number=1, windows=windows)
        try:
            self._converse(reader, writer, f.unpack(data), seen)
        except (*values.REFUSALS, OSError) as error:
            return str(error)
        except (_EndError, DependencyFailed):
            seen.append("error")
        finally:
            reader.close(_EndError)
            os.close(writer.fd)
        values.touch(seen)
        return f"{ACCEPTED} {[type(each).__name__.lower() for each in seen]}".replace("'", "")

    def _converse(self, reader, writer, steps, seen):
        """Each step comes by itself, but the last comes while a FETCH is waiting for its reply."""
        wanted, other = reader.refs.fresh(WANTED), reader.refs.fresh(OTHER)
        reader.subscribe(other, False)
        for step in [Step(0, frame(f.OBJECT, WANTED, located(f.STORED, 0, 0))), *steps[:-1]]:
            writer.take(step)
            reader.rest(False, 0)
        for step in steps[-1:]:
            writer.take(step)
            if step.data[:16] == struct.pack("<IHHQ", len(step.data), f.REPLY, 0, 1):
                seen.append(results.get(reader, wanted, None))
        reader.rest(False, 0)
        executor = Executor(reader, SimpleNamespace(obey=ignore))
        executor.callees[DEFINITION] = callee = Callee()
        callee.function = ignore
        try:
            call = executor.claim_next()
        except (KeyError, TypeError):  # An unknown definition, or an order that is no sequence.
            raise _EndError from None
        for notice in reader.take_notices():
            seen.append(results.get(reader, other, 0) if notice is other else notice)
        reader.close(_EndError)
        if call is not None:
            seen.append(executor.prepare(call))
