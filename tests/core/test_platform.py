"""What depends on the word size and the CPU. ci/platforms/wheels runs this on each platform."""

import os
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import raylite as ray
from raylite._base import machine
from raylite.exceptions import RaySystemError

MIB = 1 << 20
BY_TRIPLET = {"x86_64": "x86_64", "i386": "i686", "aarch64": "aarch64", "arm": "armv7l"}


def test_the_arch_label_is_that_of_python(start):
    start(num_cpus=1)
    arch = BY_TRIPLET[sysconfig.get_config_var("SOABI").split("-")[2]]
    assert ray.nodes()[0]["Labels"]["arch"] == arch
    assert ray.get(ray.remote(label_selector={"arch": arch})(lambda: 7).remote()) == 7


@pytest.mark.parametrize(
    ("kernel", "is_32_bit", "arch"),
    [("aarch64", True, "armv7l"), ("x86_64", True, "i686"), ("aarch64", False, "aarch64")],
)
def test_a_32_bit_python_on_a_64_bit_kernel(kernel, is_32_bit, arch, monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("", "", "", "", kernel)))
    monkeypatch.setattr(machine, "IS_32_BIT", is_32_bit)
    assert machine.architecture() == arch


def mapped_store_bytes():
    rows = [row for row in Path("/proc/self/maps").read_text().splitlines() if "ite-store" in row]
    spans = [[int(end, 16) for end in row.split()[0].split("-")] for row in rows]
    return sum(end - start for start, end in spans)


@pytest.mark.skipif(not machine.IS_32_BIT, reason="needs a 32-bit Python")
class TestWith32Bits:
    def test_an_object_too_large_to_map_harms_nothing(self, start):
        start(num_cpus=1, object_store_memory=5 << 30)
        block = np.zeros(256 * MIB, np.uint8)
        with pytest.raises(RaySystemError, match="This process is 32-bit: an object must be under"):
            ray.put([block[:] for _ in range(17)])  # Its size overflows 32 bits.
        assert ray.get(ray.remote(lambda: bytes(MIB)).remote()) == bytes(MIB)

    def test_small_arrays_all_over_the_store_do_not_use_up_the_address_space(self, start):
        start(object_store_memory=1 << 30)
        filler, kept, views = np.zeros(15 * MIB, np.uint8), [], []
        for number in range(30):
            kept.append(ray.put(filler))
            views.append(ray.get(ray.put(np.full(MIB, number, np.uint8))))
        assert 30 * MIB <= mapped_store_bytes() <= 300 * MIB
        assert [view[-1] for view in views] == list(range(30))
