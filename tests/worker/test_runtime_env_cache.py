"""The cache of runtime environments. Each `Cache` here stands for another process."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raylite._base.env_cache import Cache
from support import PATIENCE_S
from support.projects import list_tree, write_tree


@pytest.fixture
def open_cache(tmp_path):
    caches = []

    def open_cache(on_wait=int):
        caches.append(Cache(str(tmp_path), on_wait))
        return caches[-1]

    yield open_cache
    for cache in caches:
        release(cache)


def release(cache):
    while cache.locks:
        os.close(cache.locks.popitem()[1])


def fill(name="file", size=1):
    return lambda folder: write_tree(folder, {name: bytes(size)})


def names(cache):
    return sorted(name for name in os.listdir(cache.folder) if not name.endswith(".lock"))


def test_second_user_waits_for_the_builder_and_builds_nothing(open_cache):
    is_building, is_waiting = threading.Event(), threading.Event()

    def build(folder):
        is_building.set()
        assert is_waiting.wait(PATIENCE_S)
        fill("first")(folder)

    with ThreadPoolExecutor() as threads:
        first = threads.submit(open_cache().obtain, "key", build)
        assert is_building.wait(PATIENCE_S)
        open_cache().trim()
        second = open_cache(is_waiting.set).obtain("key", fill("second"))
    assert first.result() == second and list_tree(second) == ["first"]


def test_killed_builder_leaves_nothing_that_counts(open_cache, start_python, tmp_path):
    source = f"""if True:
        import os, signal
        from raylite._base.env_cache import Cache
        def build(folder):
            os.makedirs(folder + "/half")
            os.kill(os.getpid(), signal.SIGKILL)
        Cache({str(tmp_path)!r}, int).obtain(os.sys.argv[1], build)
    """
    for key in ("wanted", "forgotten"):
        start_python("-c", source, key).finish(-signal.SIGKILL)
    cache = open_cache()
    assert os.listdir(cache.obtain("wanted", fill())) == ["file"]
    cache.trim()
    assert sorted(os.listdir(cache.folder)) == ["wanted", "wanted.lock"]


def test_damaged_entry_is_built_anew_without_disturbing_its_users(open_cache):
    user, later = open_cache(), open_cache()
    first = user.obtain("key", fill())
    Path(first, "file").write_text("longer")
    second = later.obtain("key", fill())
    assert (
        Path(second, "file").read_bytes() == b"\0" and Path(first, "file").read_text() == "longer"
    )
    release(user)
    assert open_cache().obtain("key", fill("anew")) == first and list_tree(first) == ["anew"]


def test_least_recently_used_go_first_and_those_in_use_never(open_cache, monkeypatch):
    monkeypatch.setenv("RAYLITE_ENV_CACHE_MIB", "1")
    user, cache = open_cache(), open_cache()
    for age, key in enumerate(["new", "old", "reused", "held"]):
        (user if key == "held" else cache).obtain(key, fill(size=300_000))
        os.utime(f"{cache.folder}/{key}.lock", (0, 100 - age))
    release(cache)
    cache.obtain("reused", fill())
    release(cache)
    cache.trim()
    assert names(cache) == ["held", "new", "reused"]


def test_few_copies_of_ended_jobs_are_kept(open_cache):
    cache = open_cache()
    for number in range(12):
        cache.obtain(f"job-{number}", fill())
    release(cache)
    cache.trim()
    assert len(names(cache)) == 10


def test_cache_that_is_a_link_is_refused(open_cache, tmp_path):
    folder = Path(open_cache().folder)
    folder.rmdir()
    folder.symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="symbolic link"):
        open_cache()
