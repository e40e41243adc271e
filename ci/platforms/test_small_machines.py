"""One node by itself: on 32 bits, with large pages, and with little memory.

ci/platforms/boards runs this.
"""

import re

import pytest

from raylite._base.cgroups import read_int
from support.cgroups import child_cgroup

# With blocks of an odd size, so that few start at the edge of a page or a window.
FILL = """
import resource, sys
import numpy as np
import raylite as ray
from raylite.util import state

store_mib, block_mib, count = map(int, sys.argv[1:])
ray.init(num_cpus=1, object_store_memory=store_mib << 20)
size = (block_mib << 20) + 4160
make = ray.remote(lambda n: np.full(size, n, np.uint8))
ends = ray.remote(lambda array: (array[0], array[size // 2], array[-1]))
refs = []
for n in range(count):
    refs.append(ray.put(np.full(size, n, np.uint8)) if n % 2 else make.remote(n))
    ray.wait(refs[-1:])
(node,) = state.list_node_stats()
print(f"{resource.getpagesize()=} {node.store_used_bytes=} {node.spilled_bytes=}")
for n in reversed(range(count)):
    assert ray.get(ends.remote(refs[n])) == (n, n, n) and (ray.get(refs[n])[::4096] == n).all()
"""
HOARD = """
import numpy as np
import raylite as ray

ray.init(num_cpus=1, object_store_memory=1 << 30)
ref = ray.put(np.ones(700 << 20, np.uint8))
views = []
try:
    while len(views) < 10:
        views.append(ray.get(ref))
except ray.exceptions.RaySystemError as error:
    print(error)
views.clear()
assert ray.get(ref)[-1] == ray.get(ray.remote(lambda array: array[-1]).remote(ref)) == 1
"""
MAP_PAST_4_GIB = """
import mmap, os

file = os.memfd_create("probe")
os.pwrite(file, b"yes", 4 << 30)
print(mmap.mmap(file, 3, offset=4 << 30)[:])
"""


def figures(text):
    return [int(number) for number in re.findall(r"=(\d+)", text)]


@pytest.mark.parametrize("arch", ["i686", "armv7l"])
def test_32_bits_hold_over_4_gib_in_memory(arch, in_root):
    if "yes" not in in_root(arch, "python3", "-c", MAP_PAST_4_GIB):
        pytest.skip("This qemu cuts the offset of mmap to 32 bits, as Debian 12's does.")
    _, in_memory, _ = figures(in_root(arch, "python3", "-c", FILL, "4608", "128", "34"))
    assert in_memory > 4 << 30


@pytest.mark.parametrize("arch", ["i686", "armv7l"])
def test_32_bits_spill_over_4_gib(arch, in_root):
    _, _, on_disk = figures(in_root(arch, "python3", "-c", FILL, "300", "128", "35"))
    assert on_disk > 4 << 30


@pytest.mark.parametrize("arch", ["i686", "armv7l"])
def test_a_reader_that_has_used_up_its_address_space_recovers(arch, in_root):
    assert "This process is 32-bit" in in_root(arch, "python3", "-c", HOARD)


@pytest.mark.parametrize("page", [16384, 65536])
def test_large_pages(page, in_root):
    arch = "aarch64"  # Debian's Python for armhf is itself aligned to 4 KiB.
    setting = f"QEMU_PAGESIZE={page}"
    seen, _, on_disk = figures(in_root(arch, setting, "python3", "-c", FILL, "8", "1", "20"))
    assert seen == page and on_disk
    tests = "tests/core/test_platform.py", "tests/api/test_objects.py"
    in_root(arch, setting, "python3", "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)


@pytest.mark.parametrize("arch", ["x86_64", "i686", "armv7l"])
def test_the_demo_in_256_mb(arch, in_root):
    with child_cgroup("memory", 256_000_000) as group:
        text = in_root(arch, "python3", "examples/word_count.py", preexec_fn=group.enter)
        files = "memory.max_usage_in_bytes", "memory.peak"
        print("Peak bytes:", max(read_int(f"{group.folder}/{name}") or 0 for name in files))
    assert "Both found" in text and "(raylite)" not in text


def test_rllib_trains_wholly_on_armv7(in_root):
    command = "rllib train --run=PPO --env=CartPole-v0 -vv"
    text = in_root("armv7l", *command.split())
    assert float(re.findall(r"episodes, return ([\d.]+)", text)[-1]) >= 195
    assert "rllib evaluate" in text
