"""A process keeps the mappings of arrays that it has only read, within a bound."""

import os
from pathlib import Path

import numpy as np
import pytest

import raylite as ray

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="needs pagemap")


def count_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum("rw-p" in line and "memfd:raylite" in line for line in lines)


def test_the_next_read_takes_over_the_mapping_and_sees_what_is_stored_now(start):
    start()
    for number in range(50):
        assert (ray.get(ray.put(np.full(1 << 20, number, "u1"))) == number).all()
    assert 1 <= count_mappings() < 10


def test_few_are_kept_and_none_after_shutdown(start):
    start()
    refs = [ray.put(np.ones(300_000, "u1")) for _ in range(200)]
    last = ray.get(refs[0])
    assert all(ray.get(ref).all() for ref in refs)
    assert count_mappings() == 64 + 1
    ray.shutdown()
    del last
    assert count_mappings() == 0
