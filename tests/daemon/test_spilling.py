"""Held objects survive a full store, and a failing disk is named."""

import os
import shutil
import sys
from collections import deque
from pathlib import Path

import numpy as np
import psutil
import pytest

import raylite as ray
from raylite.exceptions import ObjectLostError, ObjectStoreFullError
from support import has_exited, wait_until
from support.leaks import daemon_counts
from support.mounts import start_with_mounts

MB = 10**6


def pattern(number, size=4 * MB):
    """An array in which every position differs, so that a shifted or mixed copy shows."""
    return np.arange(number << 32, (number << 32) + size // 8)


def number_of(array):
    number = int(array[0]) >> 32
    assert np.array_equal(array, pattern(number, array.nbytes))
    return number


make = ray.remote(pattern)


@ray.remote
def read(*arrays):
    return [number_of(array) for array in arrays]


def spill_files(context):
    return list(Path(context["session_dir"], "spill").iterdir())


def store_pages_bytes():
    links = Path("/proc/self/fd").iterdir()
    return next(x for x in links if "raylite-store" in str(x.resolve())).stat().st_blocks * 512


def test_every_kind_of_holder_keeps_its_value_through_churn(start, gate):
    @ray.remote
    class Server:
        def __init__(self):
            self.refs, self.views, self.version = [], [], 0

        def update(self, *gradients):
            assert [number_of(each) for each in gradients] == [self.version] * len(gradients)
            self.version += 1
            if self.version % 8 == 0:
                self.refs.append(ray.put(pattern(-self.version)))
            if self.version % 32 == 0:
                self.views.append(gradients[0])
            return pattern(self.version)

        def held(self):
            return [number_of(each) for each in ray.get(self.refs) + self.views]

    @ray.remote
    def gradient(weights):
        return weights.copy()

    context = start(object_store_memory=100 * MB)
    server, opened = Server.remote(), ray.remote(num_cpus=0)(lambda: gate.hold()).remote()
    later = ray.remote(lambda array, _: number_of(array))
    weights = ray.put(pattern(0))
    refs, pending, nested, views = [], [], [], []
    for step in range(1, 169):  # Each makes three objects of 4 MB.
        weights = server.update.remote(gradient.remote(weights), gradient.remote(weights))
        if step % 8 == 1:
            refs.append(weights)
        elif step % 8 == 2:
            pending.append(later.remote(weights, opened))
        elif step % 8 == 3:
            nested.append(ray.put({"inner": ray.put([weights])}))
        elif step % 32 == 4:
            views.append(ray.get(weights))
    assert number_of(ray.get(weights)) == 168
    assert sum(file.stat().st_size for file in spill_files(context)) > 200 * MB

    gate.open()
    assert [number_of(ray.get(ref)) for ref in refs] == list(range(1, 169, 8))
    assert ray.get(pending) == list(range(2, 169, 8))
    inner = [ray.get(ray.get(ref)["inner"])[0] for ref in nested]
    assert ray.get(read.remote(*inner)) == list(range(3, 169, 8))
    assert [number_of(view) for view in views] == list(range(4, 169, 32))
    assert ray.get(server.held.remote()) == [*range(-8, -169, -8), *range(31, 169, 32)]
    assert store_pages_bytes() <= 101 * MB


def test_spill_files_go_when_their_objects_do(start):
    context = start(object_store_memory=10 * MB)
    refs = deque(ray.put(pattern(n)) for n in range(8))
    assert len(spill_files(context)) == 6
    refs.popleft()
    wait_until(lambda: len(spill_files(context)) == 5)
    refs.clear()
    wait_until(lambda: not spill_files(context))


def test_an_object_larger_than_the_store(start):
    context = start(object_store_memory=10 * MB)
    made, put = make.remote(1, 40 * MB), ray.put(pattern(2, 40 * MB))
    assert ray.get(read.remote(made, put, pattern(3, 40 * MB))) == [1, 2, 3]
    view = ray.get(made)
    del made, put
    wait_until(lambda: len(spill_files(context)) == 1)
    assert number_of(view) == 1 and not view.flags.writeable
    del view
    wait_until(lambda: not spill_files(context))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("store_bytes", [100 * MB, 4400 * MB], ids=["in a file", "spilled"])
def test_an_object_over_4_gib(start, tmp_path, store_bytes):
    room = min(psutil.virtual_memory().available, shutil.disk_usage(tmp_path).free)
    if sys.maxsize < 1 << 32 or room < 10 << 30:
        pytest.skip("needs 64 bits, and 10 GiB of memory and of disk")
    context = start(object_store_memory=store_bytes)
    array = np.zeros((1 << 32) + 4099, np.uint8)
    marks = [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, array.size - 1]
    array[marks] = range(1, 7)
    ref = ray.put(array)
    _pushes_it_out = ray.put(pattern(0, 200 * MB))
    assert max(file.stat().st_size for file in spill_files(context)) > 1 << 32
    seen = ray.remote(lambda x: (x.size, x[marks].tolist(), np.count_nonzero(x))).remote(ref)
    assert ray.get(seen) == (array.size, [1, 2, 3, 4, 5, 6], 6)


def test_tasks_whose_arguments_together_exceed_the_store(start):
    start(object_store_memory=20 * MB, num_cpus=4)
    refs = [make.remote(n) for n in range(16)]
    spans = [(0, 16), *((n, n + 4) for n in range(13)), (0, 16)]
    results = ray.get([read.remote(*refs[a:b]) for a, b in spans])
    assert results == [list(range(a, b)) for a, b in spans]
    assert [number_of(array) for array in ray.get(refs)] == list(range(16))


def test_nested_tasks_go_on_while_their_parents_pin_the_whole_store(start):
    @ray.remote
    def descend(array, depth):
        below = ray.get(descend.remote(make.remote(depth, 8 * MB), depth - 1)) if depth else []
        return [number_of(array), *below]

    start(object_store_memory=10 * MB, num_cpus=1)
    assert ray.get(descend.remote(pattern(5, 8 * MB), 4)) == [5, 4, 3, 2, 1]
    wait_until(lambda: daemon_counts()["blobs"] == 0)
    ray.shutdown()  # A worker holds the definition of a function that calls itself until it ends.


@pytest.mark.parametrize(
    "create", [lambda *x: make.remote(*x), lambda *x: ray.put(pattern(*x))], ids=["task", "put"]
)
def test_many_small_objects_overflow_into_the_store_and_onto_disk(start, create):
    start(object_store_memory=8 * MB)
    refs = [create(n, 50_000) for n in range(1000)]
    ray.wait(refs, num_returns=len(refs))
    wait_until(lambda: daemon_counts()["inline_bytes"] < 3 * MB)
    assert daemon_counts()["disk_bytes"] > 35 * MB
    assert ray.get(read.remote(*refs)) == list(range(1000))
    assert [number_of(array) for array in ray.get(refs)] == list(range(1000))


def test_idle_store_memory_is_given_back(start):
    start(object_store_memory=200 * MB)
    refs = [ray.put(pattern(n, 30 * MB + 8)) for n in range(5)]
    assert store_pages_bytes() > 150 * MB
    del refs[::2]
    wait_until(lambda: store_pages_bytes() < 70 * MB)
    refs.append(ray.put(pattern(5, 30 * MB)))
    assert ray.get(read.remote(*refs)) == [1, 3, 5]


@pytest.mark.parametrize("size", [80, 4 * MB])
def test_an_object_outlives_the_task_or_actor_that_made_it(start, gate, size):
    def create():
        unfinished = ray.remote(num_cpus=0)(lambda: gate.hold(pattern(3, size))).remote()
        return os.getpid(), [ray.put(pattern(1, size)), make.remote(2, size), unfinished]

    @ray.remote
    class Maker:
        def create(self):
            return create()

    start(object_store_memory=5 * MB)
    maker = Maker.remote()
    made = ray.get([maker.create.remote(), ray.remote(max_calls=1)(create).remote()])
    ray.kill(maker)
    wait_until(lambda: all(has_exited(pid) for pid, _ in made))
    gate.open()
    assert ray.get([read.remote(*refs) for _, refs in made]) == [[1, 2, 3]] * 2


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("size", [6 * MB, 12 * MB], ids=["spilled", "oversized"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip_a_bit, "checksum does not match"),
        (lambda file: os.truncate(file, 1000), "ends after 1000 of"),
        (Path.unlink, "No such file"),
    ],
    ids=["changed", "truncated", "deleted"],
)
def test_a_damaged_spill_file_is_named_and_never_read(start, size, damage, cause):
    context = start(object_store_memory=10 * MB)
    damaged, intact = ray.put(pattern(1, size)), ray.put(pattern(2, 6 * MB))
    (file,) = spill_files(context)
    # The daemon's jobs start in order, so this lets it finish summing the first file.
    assert ray.get(read.remote(make.remote(3, 48 * MB))) == [3]
    damage(file)
    for ref in (damaged, read.remote(damaged)):
        with pytest.raises(ObjectLostError) as caught:
            ray.get(ref)
        for part in (damaged.hex(), cause, str(file), "object_spilling_directory"):
            assert part in str(caught.value)
    assert ray.get(read.remote(intact)) == [2]


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_spill_folder_that_was_cleaned_away_is_made_again(start, tmp_path, is_moved):
    context = start(
        object_store_memory=5 * MB, object_spilling_directory=tmp_path if is_moved else None
    )
    Path(context["session_dir"], "spill").resolve().rmdir()
    assert ray.get(read.remote(*(make.remote(n) for n in range(3)))) == [0, 1, 2]


def test_object_spilling_directory_is_used_privately_and_left_clean(start, tmp_path):
    folder = tmp_path / "not" / "there"
    start(object_store_memory=5 * MB, object_spilling_directory=str(folder))
    (folder / "mine").write_text("kept")
    refs = [ray.put(pattern(n)) for n in range(3)]
    (own,) = folder.glob("session_*")
    assert [path.stat().st_mode & 0o077 for path in (own, *own.iterdir())] == [0, 0, 0]
    assert ray.get(read.remote(*refs)) == [0, 1, 2]
    ray.shutdown()
    assert os.listdir(folder) == ["mine"]


def test_an_unusable_spilling_directory_fails_init(start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ray.exceptions.RaySystemError, match="object_spilling_directory") as caught:
        start(object_spilling_directory=tmp_path / "file")
    assert f"{tmp_path}/file" in str(caught.value)


def test_a_spill_that_fails_for_another_reason_names_that_reason(start):
    context = start(object_store_memory=5 * MB)
    kept = ray.put(pattern(1))
    folder = Path(context["session_dir"], "spill")
    folder.rmdir()
    folder.touch()
    with pytest.raises(ObjectStoreFullError, match=str(folder)) as caught:
        ray.put(pattern(2))
    assert "EEXIST" in str(caught.value) and "free of" not in str(caught.value)
    folder.unlink()
    assert ray.get(read.remote(kept, pattern(2))) == [1, 2]


FULL_DISK = """
    import numpy as np

    def block(n):
        return np.full(4 << 20, n, np.uint8)

    @ray.remote
    class Hoarder:
        def keep(self):
            self.refs = [ray.put(block(100)) for _ in range(3)]

    ray.init(num_cpus=2, object_store_memory=17 << 20, {option}={folder!r})
    hoarder, refs = Hoarder.remote(), []
    ray.get(hoarder.keep.remote())
    waiting = ray.remote(resources={{"absent": 1}})(lambda x: x).remote(block(101))
    try:
        while True:
            refs.append(ray.put(block(len(refs))))
    except ray.exceptions.ObjectStoreFullError as error:
        print(error)
    try:
        ray.get(ray.remote(block).remote(1))
    except ray.exceptions.ObjectStoreFullError:
        print("A task fails too.")

    assert ray.get(ray.remote(lambda: 7).remote()) == 7
    assert all((array == n).all() for n, array in enumerate(ray.get(refs)))
    del refs[:3]
    assert (ray.get(ray.remote(block).remote(9)) == 9).all()
"""


@pytest.mark.parametrize("option", ["object_spilling_directory", "_temp_dir"])
def test_a_full_disk_says_who_holds_what_and_the_session_goes_on(start_python, tmp_path, option):
    folder = tmp_path / "disk"
    folder.mkdir()
    setup = f"mount -t tmpfs -o size=26m small '{folder}'"
    source = FULL_DISK.format(option=option, folder=str(folder))
    text = start_with_mounts(start_python, setup, [sys.executable], source).finish().stdout
    for part in (
        "no room for an object of 4.0 MiB",
        "free of 26.0 MiB",
        str(folder),
        "16.0 MiB of its 17.0 MiB in memory, and 24.0 MiB on disk",
        "24.0 MiB  the driver",
        "12.0 MiB  actor Hoarder",
        "4.0 MiB  the arguments of",
        "object_store_memory",
        "A task fails too.",
    ):
        assert part in text
