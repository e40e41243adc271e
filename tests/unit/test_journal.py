import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import pytest

from raylite._cluster import journal as journal_module
from raylite._cluster import journal_file
from raylite._cluster.journal import Journal, open_journal
from support.servers import LOGIN, PASSWORD, Redis

FIXTURE = Path(__file__).parents[1] / "fixtures" / "journal-v1.aof"
PATIENCE_S = 30


class Head:
    """A journal, with the test's thread as its loop."""

    def __init__(self, folder, url, name):
        self.calls = SimpleQueue()
        self.reports = []
        self.journal = open_journal(str(folder), url, name, self.calls.put, self.reports.append)

    def run_until(self, condition):
        while not condition():
            self.calls.get(timeout=PATIENCE_S)()

    def commit(self, table="kv", **values):
        for key, value in values.items():
            if value is None:
                self.journal.delete(table, key.encode())
            else:
                self.journal.set(table, key.encode(), value)
        done = []
        self.journal.after_commit(lambda: done.append(True))
        self.run_until(lambda: done)

    def await_recovery(self):
        self.run_until(lambda: len(self.reports) >= 2)
        outage, recovery = self.reports
        assert "Cannot write" in outage and "works again" in recovery and "secret" not in outage
        return outage


@pytest.fixture
def open_head(tmp_path, monkeypatch):
    monkeypatch.delenv("RAYLITE_REDIS_PASSWORD", raising=False)
    monkeypatch.setattr(journal_module, "_PROBE_S", 0.05)
    with ExitStack() as cleanup:

        def open_head(url=None, name="c"):
            head = Head(tmp_path, url, name)
            cleanup.callback(head.journal.close)
            return head

        yield open_head


@pytest.fixture
def load(open_head):
    def load(url=None, name="c"):
        journal = open_head(url, name).journal
        journal.close()
        return journal.tables

    return load


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture(params=["file", "redis"])
def url(request):
    return request.getfixturevalue("redis").url + "/3" if request.param == "redis" else None


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.aof"


@pytest.fixture
def history(open_head, path, monkeypatch):
    """The tables after each batch of a small file, by the file's size at that time."""
    monkeypatch.setattr(os, "fdatasync", lambda fd: None)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    head = open_head()
    states = {0: {}, path.stat().st_size: {}}
    for changes, table in [
        ({"a": 1}, {b"a": 1}),
        ({"a": None, "b": "x" * 100}, {b"b": "x" * 100}),
        ({"c": 3}, {b"b": "x" * 100, b"c": 3}),
    ]:
        head.commit(**changes)
        states[path.stat().st_size] = {"kv": table}
    head.journal.close()
    return states


def test_the_plain_journal_keeps_nothing_and_needs_no_hiredis():
    journal, calls = Journal(), []
    journal.set("kv", b"a", 1)
    journal.after_commit(lambda: calls.append(1))
    assert (journal.tables, calls) == ({}, [1])
    source = "import sys; sys.modules['hiredis'] = None; import raylite._cluster.journal"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_tables_outlive_the_head(url, open_head, load):
    head = open_head(url)
    value = {"big": os.urandom(300_000), "more": [None, (1.5, "é\r\n")]}
    head.commit(a=1, b=2, c=3)
    head.commit("jobs", gone=1)
    head.commit("jobs", gone=None, never=None)
    head.commit(a=None, b=4)
    head.journal.set("actors", b"\0\r\n", value)
    head.journal.close()
    assert load(url) == {"kv": {b"b": 4, b"c": 3}, "actors": {b"\0\r\n": value}}
    assert not head.reports


def test_callbacks_wait_for_the_disk_and_keep_their_order(open_head, monkeypatch):
    head, calls, released = open_head(), [], threading.Event()
    monkeypatch.setattr(os, "fdatasync", lambda fd: released.wait())
    head.journal.after_commit(lambda: calls.append(0))
    head.journal.set("kv", b"a", 1)
    head.journal.after_commit(lambda: calls.append(1))
    head.journal.after_commit(lambda: 1 / 0)
    assert calls == [0]
    head.calls.get(timeout=PATIENCE_S)()  # This gives the write to the writer.
    released.set()
    call_back = head.calls.get(timeout=PATIENCE_S)
    head.journal.after_commit(lambda: calls.append(2))
    with pytest.raises(ZeroDivisionError):
        call_back()
    head.commit()
    assert calls == [0, 1, 2]


def test_the_writes_of_one_event_are_stored_together(open_head, path, monkeypatch):
    head, passes = open_head(), threading.Semaphore(0)
    monkeypatch.setattr(journal_file.FileBackend, "compact", lambda *_: passes.release())
    head.journal.set("kv", b"first", 1)
    assert all(passes.acquire(timeout=PATIENCE_S) for _ in range(2))
    head.commit(second=2)
    data = path.read_bytes()
    assert b"crc" not in data[data.index(b"first") : data.index(b"second")]


def test_a_stuck_disk_holds_up_neither_writes_nor_closing(open_head, monkeypatch):
    head, released = open_head(), threading.Event()
    journal = head.journal
    monkeypatch.setattr(os, "fdatasync", lambda fd: released.wait())
    monkeypatch.setattr(journal_module, "_CLOSE_S", 0.01)
    for number in range(1000):
        journal.set("kv", b"kept", number)
        journal.set("kv", b"%d" % number, number)
        head.calls.get_nowait()()
        journal.delete("kv", b"%d" % number)
        head.calls.get_nowait()()
    assert len(journal._changes) + len(journal._records) <= 4
    journal.close()
    released.set()
    journal._writer.join()


def test_a_second_head_or_another_cluster_is_refused(open_head, path):
    head = open_head()
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(OSError, match="Another head"):
        open_head()
    head.journal.close()
    with pytest.raises(OSError, match="belongs to the cluster 'c'"):
        open_head(name="other")


def test_a_file_cut_at_any_byte_keeps_its_whole_batches(history, open_head, load, path):
    data = path.read_bytes()
    for size in range(len(data) + 1):
        path.write_bytes(data[:size])
        head = open_head()
        assert head.journal.tables == history[max(end for end in history if end <= size)]
        head.commit("later", z=1)
        head.journal.close()
        assert load() == {**head.journal.tables, "later": {b"z": 1}}


def test_zeros_left_by_a_power_cut_are_dropped_and_reported(history, open_head, path):
    data = path.read_bytes()
    path.write_bytes(data + bytes(4096))
    head = open_head()
    head.run_until(lambda: head.reports)
    assert "4096 bytes" in head.reports[0]
    assert (head.journal.tables, path.read_bytes()) == (history[len(data)], data)


def test_damage_to_any_byte_in_the_middle_is_refused_and_left_alone(history, load, path):
    data = path.read_bytes()
    for at in range(sorted(history)[-2]):
        for bit in (1, 8):
            damaged = data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]
            path.write_bytes(damaged)
            with pytest.raises(OSError, match="empty cluster") as caught:
                load()
            assert path.read_bytes() == damaged
    good = int(re.search(r"truncate -s (\d+)", str(caught.value))[1])
    os.truncate(path, good)
    assert load() == history[good]


@pytest.mark.parametrize("data", [b"notes\n", b"*1\r\n$4\r\nPING\r\n", b"%1\r\n*0\r\n:1\r\n"])
def test_a_foreign_file_is_left_alone(load, path, data):
    path.write_bytes(data)
    with pytest.raises(OSError, match="damaged"):
        load()
    assert path.read_bytes() == data


def test_a_newer_format_is_refused(load, path, redis):
    load()
    path.write_bytes(path.read_bytes().replace(b"version\r\n$1\r\n1", b"version\r\n$1\r\n2"))
    redis.cli("HSET", "raylite:c:_journal", "version", "2")
    for url in (None, redis.url):
        with pytest.raises(OSError, match=r"format 2.*Upgrade"):
            load(url)


def test_format_1_stays_readable(load, path):
    shutil.copy(FIXTURE, path)
    tables = (
        "cluster nodes jobs names actors actor_states groups kv answers packages package_chunks"
    )
    assert set(load(name="head")) == set(tables.split())
    assert path.read_bytes() == FIXTURE.read_bytes()


def test_garbage_is_compacted_and_the_lock_is_kept(open_head, load, path, monkeypatch):
    monkeypatch.setattr(journal_file, "_COMPACT_BYTES", 4000)
    head = open_head()
    head.commit(kept=0)
    for number in range(100):
        head.commit(a=[number, bytes(500)])
        assert path.stat().st_size < 6000
    with pytest.raises(OSError, match="Another head"):
        open_head()
    head.journal.close()
    assert load() == {"kv": {b"kept": 0, b"a": [99, bytes(500)]}}


def test_redis_reads_the_file(history, load, path, redis):
    subprocess.run(["redis-check-aof", path], check=True, capture_output=True)
    redis.cli("--pipe", input=path.read_bytes())
    assert load(redis.url) == load()


def test_a_full_disk_is_ridden_out(open_head, load, tmp_path, monkeypatch):
    failures = threading.Semaphore(0)

    def fail(fd):
        failures.release()
        raise OSError(errno.ENOSPC, "No space left on device")

    head = open_head()
    head.commit(a=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", fail)
        head.commit(b=2)
        head.commit(a=None, c=3)
        assert all(failures.acquire(timeout=PATIENCE_S) for _ in range(3))
    assert "No space" in head.await_recovery()
    head.journal.close()
    assert sorted(os.listdir(tmp_path)) == ["journal.aof", "journal.lock"]
    assert load() == {"kv": {b"b": 2, b"c": 3}}


def test_a_removed_file_is_written_again(open_head, load, path):
    head = open_head()
    head.commit(a=1)
    path.unlink()
    head.await_recovery()
    head.journal.close()
    assert load() == {"kv": {b"a": 1}}


@pytest.mark.parametrize("fault", ["killed", "killed after saving", "paused", "full"])
def test_a_redis_outage_is_ridden_out(redis, open_head, load, fault):
    head = open_head(redis.url)
    head.commit(a=1, b=2)
    if fault == "paused":
        redis.process.send_signal(signal.SIGSTOP)
        os.waitpid(redis.process.pid, os.WUNTRACED)
    elif fault == "full":
        redis.cli("CONFIG", "SET", "maxmemory", "1")
    else:
        redis.cli("SAVE" if "saving" in fault else "PING")
        redis.kill()
    head.commit(c=3)
    head.commit(a=None, c=4)
    if fault == "paused":
        redis.process.send_signal(signal.SIGCONT)
    elif fault == "full":
        redis.cli("CONFIG", "SET", "maxmemory", "0")
    else:
        redis.start()
    head.await_recovery()
    head.commit(d=5)
    assert load(redis.url) == {"kv": {b"b": 2, b"c": 4, b"d": 5}}


def test_an_idle_head_refills_an_emptied_redis_and_spares_other_clusters(redis, open_head, load):
    head = open_head(redis.url, "c[*")
    head.commit(a=1)
    other = open_head(redis.url, "c[*:x")
    other.commit(b=2)
    redis.cli("DEL", "raylite:c[*:kv", "raylite:c[*:_journal")
    head.await_recovery()
    assert load(redis.url, "c[*") == {"kv": {b"a": 1}}
    assert load(redis.url, "c[*:x") == {"kv": {b"b": 2}}


def test_redis_mistakes_are_named_without_the_password(redis, load, monkeypatch):
    def failure(url):
        with pytest.raises(OSError) as caught:
            load(url)
        assert "secret" not in str(caught.value)
        return str(caught.value)

    bare = redis.url.replace(LOGIN, "")
    assert "NOAUTH" in failure(bare)
    assert "rejected" in failure(redis.url.replace("secret", "secret2"))
    assert "out of range" in failure(redis.url + "/99")
    for url in ["redis://:secret/@127.0.0.1", "redis://127.0.0.1:secret", "secret", f"{bare}?a=1"]:
        assert "malformed" in failure(url)
    monkeypatch.setenv("RAYLITE_REDIS_PASSWORD", PASSWORD)
    assert load(bare) == load(bare.replace("//", "//default@")) == {}
    redis.cli("HSET", "raylite:c:kv", "a", "junk")
    assert "damaged" in failure(bare)
    redis.kill()
    assert f"127.0.0.1:{redis.port}: Connection refused" in failure(redis.url)


def test_redis_over_tls_is_verified(open_head, load, tmp_path):
    with Redis(tmp_path, use_tls=True) as redis:
        url, unverified = redis.url, redis.url.partition("?")[0]
        head = open_head(url)
        head.commit(a=bytes(200_000))
        head.journal.close()
        assert load(url) == {"kv": {b"a": bytes(200_000)}}
        for wrong in (unverified, url.replace("127.0.0.1", "localhost")):
            with pytest.raises(OSError, match="certificate verify failed"):
                load(wrong)
        with pytest.raises(OSError, match="rediss:// for TLS"):
            load(unverified.replace("rediss", "redis"))
