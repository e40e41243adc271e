"""Frames as include/raylite/frames.h lays them out, and inputs that are made of steps.

A step says which process acts, where it writes, and what. Its size is apart from that of any frame
in it, so a frame may come in pieces.
"""

import os
import struct
from typing import NamedTuple

from fuzzing.mutation import EDGES, mutate_bytes, mutate_list
from fuzzing.target import Target
from raylite._base.syscalls import memfd_create
from raylite._core.wire.channel import CHANNEL_BYTES

SUBMIT, DONE, PUT, ADD_REFERENCE, RELEASE, PIN, UNPIN, WATCH, BLOCKED, RESUMED = range(1, 11)
FETCH, ALLOCATE, ABANDON, REQUEST, YIELD = range(11, 16)
EXECUTE, OBJECT, REPLY, ORDER, NOTICE = range(32, 37)
INLINE, STORED, IN_ARENA, IN_FILE = range(1, 5)
PACKED, FAILED, RETRYABLE, CERTAIN, FETCHING = (1 << bit for bit in range(5))
RING, TAIL, HEAD, TICKET, BOARD = range(5)  # Where a step writes.

KEY = 7
NIL = bytes(16)
_RING_BYTES, _RINGS_AT, _TICKET_AT = 128 << 10, 576, 320
_STEP = struct.Struct("<HHI")


def id_of(client, serial):
    return struct.pack("<IIQ", KEY, client, serial)


def frame(kind, *parts, flags=0):
    body = b"".join(parts)
    return struct.pack("<IHH", 8 + len(body), kind, flags) + body


def inline(data, *refs, is_error=False):
    header = struct.pack("<HHIQQ", INLINE, is_error, len(refs), len(data), 0)
    return header + b"".join(refs) + data + bytes(-len(data) % 8)


def located(form, size, place):
    return struct.pack("<HHIQQ", form, 0, 0, size, place)


def numbered(kind, number, *parts, size=0, id=NIL):
    return frame(kind, struct.pack("<QQ", number, size), id, *parts)


class Step(NamedTuple):
    who: int
    data: bytes
    where: int = RING


def pack(steps):
    return b"".join(_STEP.pack(each.who, each.where, len(each.data)) + each.data for each in steps)


def unpack(data):
    steps = []
    while len(data) >= _STEP.size:
        (who, where, size), data = _STEP.unpack_from(data), data[_STEP.size :]
        steps.append(Step(who, data[:size], where))
        data = data[size:]
    return steps


class Writer:
    """One end of a channel, with no checks. It never wraps, since inputs are shorter than rings."""

    def __init__(self, is_daemon):
        self.fd = memfd_create("channel")
        os.ftruncate(self.fd, CHANNEL_BYTES)
        ours, theirs = (128, 0) if is_daemon else (0, 128)
        self._words_at = {TAIL: ours, HEAD: theirs + 64, TICKET: _TICKET_AT}
        self._ring_at = _RINGS_AT + is_daemon * _RING_BYTES
        self._tail = 0

    def take(self, step):
        if step.where == RING:
            self._tail += os.pwrite(self.fd, step.data, self._ring_at + self._tail)
            self.take(Step(step.who, struct.pack("<I", self._tail), TAIL))
        elif step.where in self._words_at:
            os.pwrite(self.fd, step.data[:4], self._words_at[step.where])


class StepTarget(Target):
    def mutate(self, rng, data, other):
        steps, others = unpack(data), unpack(other)
        for _ in range(rng.choice((1, 1, 2, 3))):
            if not steps or rng.random() < 0.3:
                steps = mutate_list(rng, steps, others)
            else:
                at = rng.randrange(len(steps))
                steps[at : at + 1] = _mutate_step(rng, steps[at], rng.choice((data, other)))
        return pack(steps)


def _mutate_step(rng, step, other):
    who, data, _ = step
    choice = rng.random()
    if choice < 0.05:
        return [step._replace(who=rng.randrange(4))]
    if choice < 0.1:
        at = rng.randrange(len(data) + 1) & rng.choice((~7, ~7, ~0))
        return [Step(who, data[:at]), Step(who, data[at:])]
    if choice < 0.15:
        word = rng.choice((rng.choice(EDGES), rng.randrange(400))) % (1 << 32)
        return [Step(who, struct.pack("<I", word), rng.randint(TAIL, BOARD)), step]
    if choice < 0.35 and (found := [i for i in range(0, len(data), 8) if data[i] == KEY]):
        at = rng.choice(found)
        near = id_of(rng.choice((0, 1, 1, 1, 2, 3)), rng.randrange(32))
        return [step._replace(data=data[:at] + near + data[at + 16 :])]
    data = mutate_bytes(rng, data, other)
    if rng.random() < 0.9:  # Its size is right, so that the reader gets further.
        data = data[4:2000] + bytes(-(len(data[4:2000]) + 4) % 8)
        data = struct.pack("<I", len(data) + 4) + data
    return [step._replace(data=data)]
