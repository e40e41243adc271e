import errno
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import quote

import pytest

from raylite._daemon.head import journal as journal_module
from raylite._daemon.head import journal_file, redis_connection
from raylite._daemon.head.journal import Journal
from raylite._daemon.head.startup import open_journal
from support import wait_until
from support.servers import LOGIN, PASSWORD, Redis, steady_port

FIXTURE = Path(__file__).parents[1] / "fixtures" / "journal-v1.aof"
PATIENCE_S = 30


class Head:
    """A journal, with the test's thread as its loop."""

    def __init__(self, folder, url, name):
        self.calls = SimpleQueue()
        self.reports = []
        self.stops = []
        self.journal = open_journal(
            str(folder), url, name, self.calls.put, self.reports.append, self.stops.append
        )

    def run_until(self, condition):
        while not condition():
            self.calls.get(timeout=PATIENCE_S)()

    def commit(self, table="kv", **values):
        done = self.write(table, **values)
        self.run_until(lambda: done)

    def write(self, table="kv", **values):
        """Return a list that gets an item when the write is acknowledged."""
        for key, value in values.items():
            if value is None:
                self.journal.delete(table, key.encode())
            else:
                self.journal.set(table, key.encode(), value)
        done = []
        self.journal.after_commit(lambda: done.append(True))
        return done

    def await_purge(self):
        problems = []
        self.journal.after_purge(problems.append)
        self.run_until(lambda: problems)
        return problems[0]

    def await_outage(self):
        self.run_until(lambda: self.journal.outage)
        return self.journal.outage

    def await_recovery(self):
        self.run_until(lambda: self.reports and "works again" in self.reports[-1])
        outage = self.reports[0]
        assert "Cannot write" in outage and "secret" not in outage and not self.journal.outage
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
    source = "import sys; sys.modules['hiredis'] = None; import raylite._daemon.head.journal"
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
    monkeypatch.setattr(journal_file.FileBackend, "has_garbage", lambda *_: passes.release())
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
    assert len(journal._changes) + len(journal._batch) + len(journal._records) <= 5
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


def test_writes_wait_for_a_full_disk_and_need_no_room_for_a_copy(
    open_head, load, path, monkeypatch
):
    failures = threading.Semaphore(0)

    def fail(fd):
        failures.release()
        raise OSError(errno.ENOSPC, "No space left on device")

    head = open_head()
    head.commit(a=1)
    inode = path.stat().st_ino
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", fail)
        first = head.write(b=2, short_lived=1)
        assert "No space left on device. Make room" in head.await_outage()
        second = head.write(a=None, c=3, short_lived=None)
        assert all(failures.acquire(timeout=PATIENCE_S) for _ in range(3))
        head.run_until(head.calls.empty)
        assert not first and not second and head.journal.stored("kv") == {b"a": 1}
    head.run_until(lambda: first and second)
    head.await_recovery()
    assert len(head.reports) == 2 and path.stat().st_ino == inode
    head.journal.close()
    assert load() == {"kv": {b"b": 2, b"c": 3}}


def test_a_disk_that_does_not_answer_is_reported(open_head, monkeypatch):
    head, released = open_head(), threading.Event()
    monkeypatch.setattr(os, "fdatasync", lambda fd: released.wait())
    head.journal.tick(100)
    done = head.write(a=1)
    head.run_until(head.calls.empty)
    head.journal.tick(2)
    assert not head.reports
    head.journal.tick(2)
    assert "not finished in 3 s" in head.journal.outage and not done
    released.set()
    head.await_recovery()
    assert done


@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_purge_leaves_no_byte_of_what_was_deleted(open_head, load, path, is_awaited):
    head = open_head()
    head.commit(kept=1, gone="hunter2")
    head.journal.delete("kv", b"gone")
    head.journal.purge()
    if is_awaited:
        head.journal._purge_at = float("inf")  # As after a purge that took long.
        assert head.await_purge() is None
    else:
        head.commit()
        wait_until(lambda: b"hunter2" not in path.read_bytes())
    assert b"hunter2" not in path.read_bytes()
    head.journal.close()
    assert load() == {"kv": {b"kept": 1}}


def test_the_file_is_locked_even_if_its_lock_file_is_removed(open_head, tmp_path):
    head = open_head()
    for _ in range(2):  # Before a rewrite, and after it.
        (tmp_path / "journal.lock").unlink()
        with pytest.raises(OSError, match="Another head"):
            open_head()
        head.journal.set("kv", b"a", 1)
        head.journal.purge()
        assert head.await_purge() is None


def test_a_head_whose_file_was_replaced_stops_and_spares_it(open_head, load, tmp_path):
    first = open_head()
    first.commit(a=1)
    with first.journal._lock:  # Its writer is paused.
        for name in ("journal.aof", "journal.lock"):
            (tmp_path / name).unlink()
        second = open_head()
        second.commit(b=2)
        second.journal.close()
    done = first.write(c=3)
    first.run_until(lambda: first.stops)
    assert "was replaced" in first.stops[0] and not done
    first.journal.close()
    assert load() == {"kv": {b"b": 2}}


def test_a_removed_file_is_written_again(open_head, load, path):
    head = open_head()
    head.commit(a=1)
    path.unlink()
    head.run_until(lambda: head.reports)
    assert "written again" in head.reports[0]
    head.journal.close()
    assert load() == {"kv": {b"a": 1}}


@contextmanager
def broken(redis, fault, head=None):
    """Yield the words that the report must have."""
    if fault == "paused":
        with redis.paused():
            yield "timed out"
    elif fault == "full":
        redis.cli("CONFIG", "SET", "maxmemory", "1")
        yield "Raise its maxmemory"
        redis.cli("CONFIG", "SET", "maxmemory", "0")
    elif fault == "replica":
        with socket.create_server(("127.0.0.1", 0)) as silent_primary:
            redis.cli("REPLICAOF", *map(str, silent_primary.getsockname()))
            yield "address of the primary"
            redis.cli("REPLICAOF", "NO", "ONE")
    else:
        if fault == "rolled back":
            head.commit(b="old", dropped=1)
            redis.cli("SAVE")
            head.commit(b=2, dropped=None)
        redis.kill()
        yield "Start that server again"
        redis.start()


@pytest.mark.parametrize("fault", ["emptied", "rolled back", "paused", "full", "replica"])
def test_writes_wait_for_redis(redis, open_head, load, fault, monkeypatch):
    if fault == "paused":
        monkeypatch.setattr(redis_connection, "_ANSWER_S", 0.5)
    head = open_head(redis.url)
    head.commit(a=1, b=2)
    with broken(redis, fault, head) as words:
        first = head.write(c=3, short_lived=1)
        assert words in head.await_outage()
        second = head.write(a=None, c=4, short_lived=None)
        head.run_until(head.calls.empty)
        assert not first and not second
    head.run_until(lambda: first and second)
    head.await_recovery()
    assert load(redis.url) == {"kv": {b"b": 2, b"c": 4}}


@pytest.mark.parametrize("fault", ["disconnected", "emptied"])
def test_a_journal_may_fill_most_of_maxmemory(redis, open_head, load, fault):
    redis.cli("CONFIG", "SET", "maxmemory", "20mb")
    head, values = open_head(redis.url), {f"k{n}": os.urandom(60_000) for n in range(220)}
    for key, value in values.items():
        head.commit(**{key: value})
    redis.cli(*(["FLUSHALL"] if fault == "emptied" else ["CLIENT", "KILL", "TYPE", "normal"]))
    head.await_recovery()
    head.commit(k0=values["k0"])
    head.journal.close()
    assert load(redis.url) == {"kv": {key.encode(): value for key, value in values.items()}}
    assert int(re.search(rb"used_memory_peak:(\d+)", redis.cli("INFO"))[1]) < 20 << 20


def test_tables_that_are_half_refilled_are_not_loaded(redis, open_head, load):
    head = open_head(redis.url)
    head.commit(**{f"k{n}": bytes(60_000) for n in range(100)})
    redis.cli(input=b"MULTI\nFLUSHALL\nCONFIG SET maxmemory 4mb\nEXEC\n")
    head.run_until(lambda: "maxmemory" in (head.journal.outage or ""))
    with pytest.raises(OSError, match=r"is incomplete.*raylite:c:\*"):
        load(redis.url)
    redis.cli("CONFIG", "SET", "maxmemory", "0")
    head.await_recovery()
    assert len(load(redis.url)["kv"]) == 100


@pytest.mark.parametrize("fault", [None, "disconnected", "emptied"])
def test_the_earlier_of_two_heads_stops_and_erases_nothing(redis, open_head, load, fault):
    first = open_head(redis.url)
    first.commit(a=1)
    with first.journal._lock:  # Its writer is paused.
        if fault:
            redis.cli(
                *(["FLUSHALL"] if fault == "emptied" else ["CLIENT", "KILL", "TYPE", "normal"])
            )
        second = open_head(redis.url)
        second.commit(a=2, b=2)
        done = first.write(a=3, c=3)
        first.run_until(first.calls.empty)
    first.run_until(lambda: first.stops)
    assert "another head has taken over" in first.stops[0] and not done
    first.journal.close()
    second.commit(d=4)
    assert not second.reports and not second.stops
    assert load(redis.url) == {"kv": {b"a": 2, b"b": 2, b"d": 4}}


def test_a_head_with_a_slow_clock_still_takes_over(redis, open_head, monkeypatch):
    first = open_head(redis.url)
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    open_head(redis.url).commit(a=1)
    first.run_until(lambda: first.stops)


def test_an_evicted_table_is_written_again_before_the_next_answer(redis, open_head, load):
    head = open_head(redis.url)
    head.commit(a=1)
    redis.cli("DEL", "raylite:c:kv")
    head.commit(b=2)
    assert load(redis.url) == {"kv": {b"a": 1, b"b": 2}}


@pytest.mark.parametrize("suffix", ["", "/1"])
def test_redis_cluster_is_refused(tmp_path, load, suffix):
    with Redis(tmp_path, "--cluster-enabled", "yes", "--cluster-port", str(steady_port())) as redis:
        redis.cli("CLUSTER", "ADDSLOTSRANGE", "0", "16383")
        with pytest.raises(OSError, match=r"part of a Redis Cluster.*cluster-enabled no"):
            load(redis.url + suffix)


def test_a_redis_that_could_drop_the_keys_is_refused(redis, load):
    redis.cli("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    assert load(redis.url) == {}  # With no limit, it evicts nothing.
    redis.cli("CONFIG", "SET", "maxmemory", "100mb")
    with pytest.raises(OSError, match=r"allkeys-lru.*noeviction"):
        load(redis.url)
    redis.cli("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
    assert load(redis.url) == {}
    with broken(redis, "replica") as words:
        with pytest.raises(OSError, match=words):
            load(redis.url)
        redis.cli("ACL", "SETUSER", "default", "-info")
        with pytest.raises(OSError, match=f"READONLY.*{words}"):
            load(redis.url)
    assert load(redis.url) == {}


@pytest.mark.parametrize("name", ["journal-v1", "jobs-v1"])
def test_format_1_in_redis_opens_whole(redis, load, path, name):
    """The released version stored the tables of the .aof beside it. See make_redis.py."""
    shutil.copy(FIXTURE.with_stem(name), path)
    redis.cli("--pipe", input=FIXTURE.with_name(f"{name}.resp").read_bytes())
    assert load(redis.url, "head") == load(redis.url, "head") == load(name="head") != {}


def test_redis_gets_a_client_certificate(open_head, load, tmp_path):
    with Redis(tmp_path, "--tls-auth-clients", "yes", use_tls=True) as redis:
        with pytest.raises(OSError, match="ssl_certfile=FILE"):
            load(redis.url)
        both, key, certificate = (tmp_path / name for name in ("redis.pem", "my key", "cert"))
        start, mark, rest = both.read_text().partition("-----BEGIN CERTIFICATE")
        key.write_text(start), certificate.write_text(mark + rest)
        url = f"{redis.url}&ssl_certfile={certificate}"
        open_head(f"{url}&ssl_keyfile={quote(str(key))}").commit(a=1)
        assert load(f"{redis.url}&ssl_certfile={both}") == {"kv": {b"a": 1}}
        with pytest.raises(OSError, match=f"cannot load the certificate in {certificate}"):
            load(url)
        with pytest.raises(OSError, match="malformed"):
            load(f"{redis.url}&ssl_keyfile={both}")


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
