"""The store over a fake disk, whose jobs end in any order and may fail.

The arena and the files are modelled by whose bytes they hold, so a lost or overwritten copy
shows as soon as it happens.
"""

import errno
import random
from functools import partial

import pytest

from raylite._core.store.store import Store

UNIT = 1 << 18


class FakeDisk:
    def __init__(self, capacity_units):
        self.arena = [None] * capacity_units
        self.files = {}
        self.jobs = []

    def read(self, offset, size):
        """The name of the blob whose bytes fill this part of the arena, or None."""
        names = set(self.arena[offset // UNIT : (offset + size) // UNIT])
        return names.pop() if len(names) == 1 else None

    def write(self, offset, size, name):
        self.arena[offset // UNIT : (offset + size) // UNIT] = [name] * (size // UNIT)

    def finish(self, index=0, fails=False):
        work, done = self.jobs.pop(index)
        error = OSError(errno.ENOSPC, "full") if fails else None
        done(None if fails else work(), error)

    def finish_all(self, fails=False):
        for _ in range(10_000):
            if not self.jobs:
                return
            self.finish(fails=fails)
        raise AssertionError("the store keeps the disk busy for ever")

    def spill(self, file, offset, size, done):
        def work():
            assert file not in self.files
            self.files[file] = self.read(offset, size)
            return self.files[file]

        self.jobs.append((work, done))

    def restore(self, file, offset, size, checksum, done):
        def work():
            assert checksum in (self.files[file], None)
            if offset is not None:
                self.write(offset, size, self.files[file])

        self.jobs.append((work, done))

    def create(self, file, size, done):
        self.jobs.append((partial(self.files.__setitem__, file, None), done))

    def checksum(self, file, size, done):
        self.jobs.append((lambda: self.files[file], done))

    def remove(self, file):
        del self.files[file]

    def punch(self, offset, size, done):
        self.jobs.append((partial(self.write, offset, size, None), done))

    def later(self, delay_s, callback):
        self.jobs.append((lambda: None, lambda *_: callback()))


class Held:
    """A client's view of one blob."""

    def __init__(self, name, blob):
        self.name, self.blob = name, blob
        self.is_sealed = self.is_discarded = False
        self.places = []  # Where each of its pins was told that it is.


def place_of(blob):
    return ("file", blob.file) if blob.block is None else ("arena", blob.block.offset)


class Clients:
    def __init__(self, capacity_units):
        self.disk = FakeDisk(capacity_units)
        self.store = Store(capacity_units * UNIT, self.disk)
        self.held = []
        self.unanswered = 0
        self.errors = []
        self._last_name = 0

    def allocate(self, units):
        self.unanswered += 1
        if blob := self.store.allocate_now(units * UNIT):
            self._allocated(blob, None)
        else:
            self.store.allocate(units * UNIT, self._allocated)

    def _allocated(self, blob, error):
        self.unanswered -= 1
        assert (blob is None) != (error is None)
        if error:
            self.errors.append(error)
            return
        self._last_name += 1
        held = Held(self._last_name, blob)
        held.places.append(place_of(blob))
        if blob.block is None:
            self.disk.files[blob.file] = held.name
        else:
            self.disk.write(blob.block.offset, blob.size, held.name)
        self.held.append(held)

    def put(self, units):
        self.allocate(units)
        self.disk.finish_all()
        self.let_go(self.held[-1])
        return self.held[-1]

    def fetch(self, held):
        self.unanswered += 1
        self.store.pin(held.blob)
        self.store.restore(held.blob, partial(self._fetched, held))

    def _fetched(self, held, error):
        self.unanswered -= 1
        if error:
            self.errors.append(error)
            self.store.unpin(held.blob)
        else:
            held.places.append(place_of(held.blob))

    def let_go(self, held):
        held.places.pop()
        if held.is_sealed or held.is_discarded:
            self.store.unpin(held.blob)
        else:
            held.is_sealed = True
            self.store.seal(held.blob)

    def discard(self, held):
        held.is_discarded = True
        self.store.discard(held.blob)

    def check(self):
        self.held = [held for held in self.held if held.blob.pins or not held.is_discarded]
        for held in self.held:
            blob = held.blob
            assert blob.block is not None or blob.file, "the last copy has gone"
            if blob.block is not None:
                assert self.disk.read(blob.block.offset, blob.size) == held.name
            if blob.file:
                assert self.disk.files[blob.file] == held.name
            assert set(held.places) <= {place_of(blob)}, "a pinned blob has moved"
        pinned = sum(held.blob.size for held in self.held if held.blob.pins)
        assert self.store.pinned_bytes == pinned
        assert self.disk.jobs or not self.unanswered, "a client waits for nothing"


@pytest.mark.parametrize("seed", range(100))
def test_nothing_is_lost_or_moved_and_everyone_is_answered(seed):
    rng = random.Random(seed)
    capacity = rng.randint(4, 64)
    clients = Clients(capacity)
    store, disk = clients.store, clients.disk
    failure_rate = rng.choice([0, 0.1, 0.5, 0.9])
    weights = {"allocate": 2, "fetch": 2, "let_go": rng.uniform(2, 8), "discard": 1.2, "trim": 0.3}
    weights["finish"] = rng.uniform(2, 10)
    for step in rng.choices(list(weights), list(weights.values()), k=800):
        pinned = [held for held in clients.held if held.places]
        kept = [held for held in clients.held if not held.is_discarded]
        sealed = [held for held in kept if held.is_sealed]
        if step == "allocate":
            clients.allocate(rng.randint(1, rng.choice([2, capacity // 2, capacity + 4])))
        elif step == "fetch" and sealed:
            clients.fetch(rng.choice(sealed))
        elif step == "let_go" and pinned:
            clients.let_go(rng.choice(pinned))
        elif step == "discard" and kept:
            clients.discard(rng.choice(kept))
        elif step == "trim":
            store.trim()
        elif step == "finish" and disk.jobs:
            disk.finish(rng.randrange(len(disk.jobs)), rng.random() < failure_rate)
        clients.check()

    disk.finish_all()
    assert clients.unanswered == 0
    assert failure_rate or not clients.errors
    clients.errors.clear()
    for held in clients.held:
        if held.is_sealed and not held.is_discarded:
            clients.fetch(held)
            disk.finish_all()
            clients.check()
        while held.places:
            clients.let_go(held)
    assert not clients.errors

    for held in clients.held:
        if not held.is_discarded:
            clients.discard(held)
    disk.finish_all()
    assert (store.blob_count, store.used_bytes, store.pinned_bytes, store.disk_bytes) == (0,) * 4
    assert not disk.files


def test_the_least_recently_used_is_spilled_and_no_more():
    clients = Clients(12)
    first, second, third = (clients.put(4) for _ in range(3))
    clients.fetch(first)
    clients.let_go(first)
    clients.put(4)
    assert [held.blob.block is None for held in (first, second, third)] == [False, True, False]


def test_a_restored_blob_is_not_written_again():
    clients = Clients(4)
    blobs = [clients.put(4), clients.put(4)]
    for held in blobs * 3:
        clients.fetch(held)
        clients.disk.finish_all()
        clients.check()
        clients.let_go(held)
    assert sorted(clients.disk.files) == [1, 2]


def test_a_full_disk_fails_the_new_blob_and_keeps_the_old():
    clients = Clients(4)
    old = clients.put(4)
    clients.allocate(1)
    clients.disk.finish_all(fails=True)
    assert [error.errno for error in clients.errors] == [errno.ENOSPC]
    assert old.blob.block is not None
    assert clients.put(1).blob.block is not None
    clients.check()


def test_a_trim_under_way_causes_no_spill():
    clients = Clients(16)
    clients.put(4)
    clients.discard(clients.put(4))
    assert clients.store.trim()
    assert clients.store.used_bytes == 4 * UNIT
    clients.put(4)
    assert not clients.disk.files
