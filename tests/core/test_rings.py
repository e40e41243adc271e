"""Both ends of a channel over one memfd: in one process, and racing in two."""

import mmap
import os
import random
import struct
import subprocess
import sys
import zlib
from collections import deque

import pytest

from raylite._base.syscalls import memfd_create
from raylite._core.wire.channel import CHANNEL_BYTES, Channel

RING_BYTES = 128 * 1024
UP_BYTES_AT = CHANNEL_BYTES - 2 * RING_BYTES
HEADER_BYTES = 8
TICKETS = 1 << 32

PEER = """
import os, sys
from raylite._core.wire.channel import Channel
channel, parent = Channel(int(sys.argv[1]), False), os.getppid()
def frames():
    while os.getppid() == parent:
        frame = channel.receive()
        channel.finish_reading()
        channel.publish()
        if frame is None:
            os.sched_yield()
        else:
            yield frame
"""


@pytest.fixture
def fd():
    fd = memfd_create("channel")
    os.ftruncate(fd, CHANNEL_BYTES)
    yield fd
    os.close(fd)


@pytest.fixture
def start_peer(fd):
    """Run code on the client's end in another process. Give a function that checks on it."""
    peers = []

    def start(code):
        peer = subprocess.Popen([sys.executable, "-c", PEER + code, str(fd)], pass_fds=[fd])
        peers.append(peer)

        def pause():
            assert peer.poll() is None
            os.sched_yield()

        return pause

    yield start
    for peer in peers:
        peer.kill()
        peer.wait()


def random_frame(rng):
    around = rng.choice([0, 0, 0, 200, 200, 5000, RING_BYTES // 2, RING_BYTES, 3 * RING_BYTES])
    return rng.randrange(1 << 16), rng.randbytes(max(around + 8 * rng.randint(-3, 3), 0))


def read_all(channel):
    frames = list(iter(channel.receive, None))
    channel.finish_reading()
    return frames


@pytest.mark.parametrize("seed", range(20))
def test_frames_arrive_whole_and_in_order_under_any_interleaving(fd, seed):
    rng = random.Random(seed)
    daemon, client = Channel(fd, True), Channel(fd, False)
    directions = [(daemon, client, deque()), (client, daemon, deque())]
    weights = [1, rng.uniform(0.3, 4), rng.uniform(1, 6), rng.uniform(0.3, 4)]
    for step in rng.choices(["send", "publish", "receive", "finish"], weights, k=2000):
        writer, reader, on_the_way = rng.choice(directions)
        if step == "send":
            on_the_way.append(random_frame(rng))
            writer.send(*on_the_way[-1])
        elif step == "publish":
            writer.publish()
        elif step == "finish":
            reader.finish_reading()
        elif (frame := reader.receive()) is not None:
            assert frame == on_the_way.popleft()

    for writer, reader, on_the_way in directions:
        rest = []
        while writer.publish():
            rest += read_all(reader)
        assert rest + read_all(reader) == list(on_the_way)


def test_nothing_shows_before_it_is_published(fd):
    writer, reader = Channel(fd, True), Channel(fd, False)
    writer.send(1, b"12345678")
    assert reader.receive() is None
    assert not writer.publish()
    assert reader.receive() == (1, b"12345678")


@pytest.mark.parametrize("extra", [-8, 0, 8])
def test_the_reader_learns_once_that_the_writer_waits_for_room(fd, extra):
    writer, reader = Channel(fd, True), Channel(fd, False)
    writer.send(1, bytes(RING_BYTES - HEADER_BYTES + extra))
    assert writer.publish() == (extra > 0)
    assert (reader.receive() is None) == (extra > 0)
    assert reader.finish_reading() == (extra > 0)
    assert not writer.publish()
    reader.receive()
    assert not reader.finish_reading()


@pytest.mark.parametrize("seed", range(2))
def test_positions_wrap_at_32_bits(fd, seed):
    rng = random.Random(seed)
    writer, reader = Channel(fd, False), Channel(fd, True)
    filler = bytes(RING_BYTES // 2 - HEADER_BYTES)
    for _ in range((1 << 32) // (RING_BYTES // 2) - 8):
        writer.send(1, filler)
        writer.publish()
        reader.receive()
        reader.finish_reading()

    sent, received = [random_frame(rng) for _ in range(100)], []
    for frame in sent:
        writer.send(*frame)
        writer.publish()
        if rng.random() < 0.7:
            received += read_all(reader)
    while writer.publish():
        received += read_all(reader)
    assert received + read_all(reader) == sent
    (tail,) = struct.unpack("<I", os.pread(fd, 4, 0))
    assert tail == sum(HEADER_BYTES + len(body) for _, body in sent) - 4 * RING_BYTES


@pytest.mark.parametrize("size", [0, 4, 12, 1 << 31, (1 << 32) - 8])
def test_a_malformed_size_raises(fd, size):
    writer, reader = Channel(fd, False), Channel(fd, True)
    writer.send(1, bytes(8))
    writer.publish()
    with mmap.mmap(fd, CHANNEL_BYTES) as shared:
        struct.pack_into("<I", shared, UP_BYTES_AT, size)
    with pytest.raises(ValueError, match=f"its size is {size}"):
        reader.receive()


def test_an_unpadded_body_is_refused(fd):
    with pytest.raises(ValueError, match="padded to 8"):
        Channel(fd, True).send(1, b"odd")


@pytest.mark.parametrize("seed", range(3))
def test_another_process_echoes_every_frame(fd, start_peer, seed):
    rng = random.Random(seed)
    channel = Channel(fd, True)
    pause = start_peer("for frame in frames(): channel.send(*frame)")
    expected, unsent_count = deque(), 400
    while unsent_count or expected:
        if unsent_count and len(expected) < 50:
            kind, body = random_frame(rng)
            channel.send(kind, body)
            expected.append((kind, zlib.crc32(body)))
            unsent_count -= 1
        else:
            pause()
        channel.publish()
        for kind, body in read_all(channel):
            assert (kind, zlib.crc32(body)) == expected.popleft()


@pytest.mark.parametrize("first", [0, TICKETS - 2])
def test_tickets_are_claimed_in_order_and_not_after_a_revocation(fd, first):
    daemon, worker = Channel(fd, True), Channel(fd, False)
    tickets = [(first + n) % TICKETS for n in range(6)]
    daemon.revoke(first)
    assert not worker.claim(tickets[1])
    assert [worker.claim(ticket) for ticket in tickets[:3]] == [True] * 3
    assert not worker.claim(tickets[2])
    assert daemon.revoke(tickets[5]) == tickets[3]
    assert [worker.claim(ticket) for ticket in tickets[3:]] == [False, False, True]


CLAIMER = """
for kind, body in frames():
    if kind == 1:
        first, count = int.from_bytes(body[:4], "little"), int.from_bytes(body[4:], "little")
        won = sum(channel.claim((first + n) % (1 << 32)) for n in range(count))
        channel.send(1, won.to_bytes(8, "little"))
"""


@pytest.mark.parametrize("seed", range(3))
def test_each_ticket_goes_to_exactly_one_side_of_the_race(fd, start_peer, seed):
    rng = random.Random(seed)
    channel = Channel(fd, True)
    pause = start_peer(CLAIMER)
    count, ticket = 200, TICKETS - 10_000
    channel.revoke(ticket)
    not_revoked, claimed = [], []
    for _ in range(100):
        # Several rounds are in flight at once, so that stale claims meet later tickets.
        for _ in range(5):
            channel.send(1, struct.pack("<II", ticket, count))
            channel.publish()
            sum(range(rng.randrange(2000)))
            following = (ticket + count) % TICKETS
            not_revoked.append((channel.revoke(following) - ticket) % TICKETS)
            ticket = following
        while len(claimed) < len(not_revoked):
            claimed += [int.from_bytes(body, "little") for _, body in read_all(channel)]
            pause()
    assert claimed == not_revoked
