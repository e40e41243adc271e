"""PyTorch and ctypes write to a read-only array. That must change only the writer's own array."""

import ctypes
import resource
from collections import deque

import numpy as np
import psutil
import pytest

import raylite as ray

STORE_BYTES = 8 << 20
# In a ref, in a frame, copied from the store, mapped from it, and mapped from a file.
SIZES = [1, 400, 50_000, 120_000, 1 << 20, STORE_BYTES + 1]


def overwrite(array):
    """Write through the array's address, as `torch.from_numpy(array).fill_(9)` does."""
    ctypes.memset(array.ctypes.data, 9, array.nbytes)
    assert (array == 9).all()


@pytest.fixture(scope="module", autouse=True)
def session():
    with ray.init("local", num_cpus=1, object_store_memory=STORE_BYTES):
        yield


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("wrap", [list, deque], ids=["plain", "pickled"])
@pytest.mark.parametrize("maker", ["put", "task"])
def test_no_other_read_sees_a_write(size, wrap, maker):
    value = wrap([np.ones(size, "u1")])
    ref = ray.put(value) if maker == "put" else ray.remote(lambda v: v).remote(value)
    earlier, written = ray.get(ref)[0], ray.get(ref)[0]
    overwrite(written)
    ray.get(ray.remote(lambda value: overwrite(value[0])).remote(ref))
    assert (earlier == 1).all() and (ray.get(ref)[0] == 1).all()
    assert ray.get(ray.remote(lambda value: (value[0] == 1).all()).remote(ref))
    assert bytes([1])[0] == 1  # Python has one object for each single byte.


def test_a_write_does_not_hide_the_next_object_in_that_place():
    for number in range(20):
        array = ray.get(ray.put(np.full(1 << 20, number, "u1")))
        assert (array == number).all()
        overwrite(array)


@pytest.mark.parametrize("place", [0, 2 << 20, -1])
def test_one_written_byte_does_not_outlive_its_array(place):
    ref = ray.put(np.ones(3 << 20, "u1"))
    for _ in range(3):
        array = ray.get(ref)
        assert (array == 1).all()
        ctypes.memset(array[place:].ctypes.data, 9, 1)
        del array


def test_a_retry_gets_the_argument_as_it_was(attempts):
    @ray.remote(retry_exceptions=True)
    def spoil(array):
        total = int(array.sum())
        overwrite(array)
        if attempts.add() == 1:
            raise ValueError
        return total

    assert ray.get(spoil.remote(np.ones(100, "u1"))) == 100


@pytest.mark.parametrize(("size", "count"), [(200_000, 1000), (4 << 20, 50)])
def test_arrays_that_are_only_read_take_little_memory_of_their_own(size, count):
    def own_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    ref, before = ray.put({"layer": np.ones(size, "u1"), "pickled": range(3)}), own_bytes()
    arrays = [ray.get(ref)["layer"] for _ in range(count)]
    assert all(array.all() for array in arrays)
    assert own_bytes() - before < size * count / 4


@pytest.mark.skipif(ctypes.sizeof(ctypes.c_void_p) < 8, reason="the address space ends sooner")
def test_more_arrays_than_a_process_may_have_mappings():
    @ray.remote(max_calls=1)
    def hold_many(refs):
        arrays = [ray.get(refs[0])[0] for _ in range(70_000)]
        overwrite(arrays[-1])
        return sum(int(array[0]) for array in arrays)

    ref = ray.put([np.ones(10, "u1"), bytes(110_000), np.ones(1, "u1")])
    assert ray.get(hold_many.remote([ref])) == 69_999 + 9


def test_an_array_is_read_under_a_limit_on_writable_memory():
    @ray.remote(max_calls=1)
    def read(refs):
        limit = psutil.Process().memory_info().data + (4 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        return int(ray.get(refs[0])[-1])

    assert ray.get(read.remote([ray.put(np.ones(32 << 20, "u1"))])) == 1
