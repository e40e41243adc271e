"""The allocator, against a model that keeps one entry for each 64-byte grain."""

import random
import re

import pytest

from raylite._core.store.allocator import Allocator

GRAIN = 64
CLEAN, DIRTY, USED = b"c", b"d", b"u"


class Model:
    def __init__(self, capacity_bytes):
        self.grains = bytearray(CLEAN * (capacity_bytes // GRAIN))

    def mark(self, block, state):
        assert block.offset % GRAIN == block.size % GRAIN == 0
        span = slice(block.offset // GRAIN, (block.offset + block.size) // GRAIN)
        assert span.stop <= len(self.grains)
        assert state != USED or USED not in self.grains[span], "two blocks overlap"
        self.grains[span] = state * (block.size // GRAIN)

    def gaps(self):
        """The offset and size of each free run, and whether it may have pages."""
        return [
            (run.start() * GRAIN, len(run[0]) * GRAIN, DIRTY in run[0])
            for run in re.finditer(b"[cd]+", self.grains)
        ]


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_the_model(seed):
    rng = random.Random(seed)
    capacity = rng.randrange(1 << 12, 1 << 18)
    allocator, model, live = Allocator(capacity), Model(capacity), []
    for _ in range(2000):
        choice = rng.random()
        if choice < 0.55:
            size = rng.randrange(1 << rng.randrange(1, capacity.bit_length()))
            block = allocator.allocate(size)
            fits = any(room >= size for _, room, _ in model.gaps())
            assert (block is not None) == fits
            if fits:
                assert max(size, 1) <= block.size < max(size, 1) + GRAIN
                model.mark(block, USED)
                live.append(block)
        elif choice < 0.98 and live:
            block = live.pop(rng.randrange(len(live)))
            model.mark(block, DIRTY)
            allocator.free(block)
        else:
            smallest = 1 << rng.randrange(6, 12)
            due = {
                (at, size) for at, size, is_dirty in model.gaps() if is_dirty and size >= smallest
            }
            taken = allocator.take_dirty(smallest)
            assert due <= {(block.offset, block.size) for block in taken}
            for block in taken:
                model.mark(block, USED)
            for block in taken:
                model.mark(block, CLEAN)
                allocator.free(block, False)
            assert allocator.take_dirty(smallest) == []
        assert allocator.used_bytes == model.grains.count(USED) * GRAIN

    for block in live:
        allocator.free(block)
    assert allocator.allocate(capacity - capacity % GRAIN).offset == 0


def test_the_one_gap_that_fits_is_found_among_many_that_nearly_do():
    sizes = [17 * GRAIN] + [16 * GRAIN] * 100
    allocator = Allocator(sum(sizes) + len(sizes) * GRAIN)
    pairs = [(allocator.allocate(size), allocator.allocate(GRAIN)) for size in sizes]
    for gap, _ in pairs:
        allocator.free(gap)
    assert allocator.allocate(17 * GRAIN).offset == 0


def test_freed_pages_are_reused_before_untouched_ones():
    allocator = Allocator(1 << 30)
    first, _second = allocator.allocate(1 << 20), allocator.allocate(1 << 20)
    allocator.free(first)
    assert allocator.allocate(1 << 19).offset == 0


def test_offsets_pass_32_bits():
    allocator = Allocator(1 << 40)
    blocks = [allocator.allocate((5 << 30) + 1) for _ in range(3)]
    assert [block.offset for block in blocks] == [n * ((5 << 30) + GRAIN) for n in range(3)]
    assert allocator.allocate((1 << 64) - 1) is None


def test_a_second_free_is_caught():
    allocator = Allocator(1 << 20)
    blocks = [allocator.allocate(GRAIN) for _ in range(2)]
    for block in blocks:
        allocator.free(block)
    for block in blocks:
        with pytest.raises(AssertionError, match="freed twice"):
            allocator.free(block)
