import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raylite._base.sessions import (
    Session,
    create_session,
    live_sessions,
    prune_sessions,
    temp_root,
)

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="gives files to another user")


@pytest.fixture
def root(tmp_path):
    return temp_root(f"{tmp_path}/sessions")


@pytest.fixture
def default_root(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLITE_TMPDIR", str(tmp_path))
    return tmp_path / f"raylite-{os.geteuid()}"


def mode(path):
    return os.stat(path).st_mode & 0o777


def dead_session(root):
    session = create_session(root)
    os.close(session.lock())
    Path(session.spill, "object").touch()
    Path(session.logs, "daemon.log").touch()
    return session


def test_the_root_follows_the_first_variable_that_is_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYLITE_TMPDIR", "")
    monkeypatch.setenv("RAY_TMPDIR", "")
    for name in ("TMPDIR", "RAY_TMPDIR", "RAYLITE_TMPDIR"):
        monkeypatch.setenv(name, name)
        assert temp_root(None) == f"{tmp_path}/{name}/raylite-{os.geteuid()}"
        assert mode(temp_root(None)) == 0o700
    assert temp_root("given") == f"{tmp_path}/given"


@pytest.mark.parametrize("kind", ["link", "file", pytest.param("foreign", marks=needs_root)])
def test_an_unsafe_default_root_is_refused(default_root, kind):
    if kind == "link":
        default_root.symlink_to(default_root.parent)
    elif kind == "file":
        default_root.touch()
    else:
        default_root.mkdir()
        os.chown(default_root, 54321, -1)
    with pytest.raises(OSError, match="set RAYLITE_TMPDIR"):
        temp_root(None)


def test_only_the_default_root_is_made_private_again(default_root):
    default_root.mkdir()
    default_root.chmod(0o777)
    assert mode(temp_root(str(default_root))) == 0o777
    assert mode(temp_root(None)) == 0o700


def test_a_new_session_is_private_and_the_latest(root):
    create_session(root)
    session = create_session(root)
    assert re.fullmatch(rf"session_[\d-]{{10}}_[\d-]{{8}}_\d{{6}}_{os.getpid()}", session.name)
    assert {mode(path) for path in (session.path, session.logs, session.spill)} == {0o700}
    assert Session(f"{root}/session_latest").name == session.name


def test_a_session_is_made_even_if_the_link_cannot_be(root):
    os.mkdir(f"{root}/session_latest")
    assert sorted(os.listdir(create_session(root).path)) == ["logs", "raylite.lock", "spill"]


def test_a_session_lives_as_long_as_the_process_with_its_lock(root):
    older, session = create_session(root), create_session(root)
    code = "import sys; from raylite._base.sessions import Session\n"
    code += "print(Session(sys.argv[1]).lock(), flush=True); input()"
    command = [sys.executable, "-c", code, session.path]
    lock = older.lock()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemon:
        assert daemon.stdout.readline()
        assert [live.name for live in live_sessions(root)] == [session.name, older.name]
        with pytest.raises(OSError, match="Another daemon"):
            session.lock()
        daemon.kill()
    os.close(lock)
    assert live_sessions(root) == live_sessions(f"{root}/missing") == []


def test_looking_at_a_session_does_not_keep_its_daemon_out(root):
    session = create_session(root)
    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(lambda: [session.is_live() for _ in range(2000)])
        while not looking.done():
            os.close(session.lock())
        looking.result()


@pytest.mark.parametrize("folder", ["s", "é" * 100])
def test_the_socket_works_at_any_depth(tmp_path, folder):
    session = create_session(temp_root(f"{tmp_path}/{folder}"))
    with pytest.raises(FileNotFoundError, match=session.name):
        session.connect()
    with session.listen() as listener, session.connect() as client, listener.accept()[0] as server:
        client.send(b"one")
        client.send(b"two")
        assert (server.type, server.recv(99)) == (socket.SOCK_SEQPACKET, b"one")
    with pytest.raises(ConnectionRefusedError):
        session.connect()


def test_spill_elsewhere_is_removed_with_its_link(root, tmp_path):
    session = create_session(root)
    for _ in range(2):
        session.spill_to(f"{tmp_path}/disk")
    Path(session.spill, "object").touch()
    assert os.listdir(tmp_path / "disk" / session.name) == ["object"]
    assert mode(session.spill) == 0o700
    for _ in range(2):
        session.remove_spill()
    assert os.listdir(tmp_path / "disk") == [] and not os.path.lexists(session.spill)


def test_spilling_to_the_root_does_not_cost_the_logs(root):
    session = dead_session(root)
    session.spill_to(root)
    session.remove_spill()
    assert os.listdir(session.logs) == ["daemon.log"]


def test_a_spill_link_made_by_hand_is_not_followed(root, tmp_path):
    session = create_session(root)
    (tmp_path / "data").mkdir()
    os.rmdir(session.spill)
    os.symlink(tmp_path / "data", session.spill)
    session.remove_spill()
    assert (tmp_path / "data").exists()


def test_pruning_spares_live_starting_and_recent_sessions(root):
    live, starting, abandoned = (create_session(root) for _ in range(3))
    lock = live.lock()
    os.utime(f"{abandoned.path}/raylite.lock", (0, 0))
    dead = [dead_session(root) for _ in range(30)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(prune_sessions, [root] * 4, [2] * 4))
    os.close(lock)
    kept = [live, starting, *dead[-2:]]
    assert set(os.listdir(root)) == {"session_latest", *(session.name for session in kept)}
    assert [os.path.exists(session.spill) for session in kept] == [True, True, False, False]
    assert os.listdir(dead[-1].logs) == ["daemon.log"]


def test_pruning_leaves_folders_that_raylite_did_not_make(root, tmp_path):
    rays = Path(root, "session_2020-01-01_00-00-00_000000_1/spill")
    rays.mkdir(parents=True)
    elsewhere = dead_session(temp_root(f"{tmp_path}/elsewhere"))
    os.symlink(elsewhere.path, f"{root}/{elsewhere.name}")
    prune_sessions(root, keep=0)
    assert rays.exists() and os.listdir(elsewhere.spill) == ["object"]


@needs_root
def test_another_users_sessions_are_left_alone(root):
    live, dead = create_session(root), dead_session(root)
    lock = live.lock()
    for session in (live, dead):
        os.chown(session.path, 54321, -1)
    prune_sessions(root, keep=0)
    assert live_sessions(root) == [] and os.listdir(dead.spill) == ["object"]
    os.close(lock)
