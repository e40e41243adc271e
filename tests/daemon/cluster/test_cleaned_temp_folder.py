"""A running node keeps its files from the real cleaners of temp folders, or puts them back."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import raylite as ray
from api.support import call
from raylite._base.sessions import Session
from raylite._client import discovery
from support import PATIENCE_S, has_exited, wait_until
from support.servers import steady_port

DAY_S = 24 * 3600
MEBIBYTES_20 = 20 << 20  # The store of 32 MiB has room for one.


def tree(folder):
    return {folder, *folder.rglob("*")}


def age(paths):
    """As after eleven idle days. The lock's age tells the node, so that comes last."""
    long_ago = time.time() - 11 * DAY_S
    for path in sorted(paths, key=lambda path: path.name == "raylite.lock"):
        os.utime(path, (long_ago, long_ago), follow_symlinks=False)


def program(name, package):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or pytest.skip(f"needs {package}")


def clean_by_systemd(folder, _):
    """An age of 0 spares only what is locked. --root keeps it from the machine's own folders."""
    command = program("systemd-tmpfiles", "systemd"), "--clean", f"--root={folder.parent}", "-"
    subprocess.run(command, input=f"e /{folder.name} - - - 0\n", text=True, check=True)


def clean_by_timestamps(folder, ours):
    tmpreaper = program("tmpreaper", "tmpreaper")
    age(tree(folder))
    wait_until(lambda: all(path.lstat().st_mtime > time.time() - DAY_S for path in ours))
    for flags in (["--mtime-dir", "--symlinks"], ["--mtime", "--all"]):
        subprocess.run([tmpreaper, *flags, "7d", folder], check=True)


@pytest.mark.parametrize("clean", [clean_by_systemd, clean_by_timestamps])
def test_cleaners_take_none_of_a_running_nodes_files(machine, folder, tmp_path, clean):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/data").write_text("sent along")
    here = machine()
    head = here.start_head(f"--port={steady_port()}", f"--object-spilling-directory={folder}/disk")
    ray.init(head.address, runtime_env={"working_dir": str(tmp_path / "project")})
    read = call.remote(lambda: os.path.abspath("data"))
    refs = [ray.put(bytes([number]) * MEBIBYTES_20) for number in range(3)]
    sent = Path(ray.get(read))
    ours = tree(head.session) | tree(folder / "disk" / head.session.name) | {here.token_file, sent}
    ours |= {here.root / "session_latest", *here.root.glob("head-*/*")}
    assert {"journal.aof", "journal.lock", "socket", "node"} <= {path.name for path in ours}
    assert len(tree(folder / "disk")) > 3
    (folder / "stale").touch()

    clean(folder, ours)
    assert not (folder / "stale").exists()
    assert [path for path in ours if not os.path.lexists(path)] == []
    assert [ray.get(ref)[-1] for ref in refs] == [0, 1, 2] and sent.read_text() == "sent along"
    assert "Files were removed" not in head.log


def test_a_node_whose_folder_is_removed_can_be_found_joined_and_stopped(machine, folder):
    here = machine()
    head = here.start_head(f"--port={steady_port()}")
    token = here.token_file.read_text()
    here.root.rename(folder / "removed")
    shutil.rmtree(folder / "removed")
    wait_until(lambda: discovery.standalone_sessions(str(here.root)))
    assert here.token_file.read_text() == token
    assert [path.stat().st_mode & 0o777 for path in (here.root, head.session)] == [0o700] * 2
    assert Session(f"{here.root}/session_latest").path == str(head.session)

    assert ray.init()["session_dir"] == str(head.session)
    refs = [ray.put(bytes([number]) * MEBIBYTES_20) for number in range(3)]
    assert ray.get(call.remote(len, refs[0]), timeout=PATIENCE_S) == MEBIBYTES_20
    assert "Files were removed" in head.log
    ray.shutdown()
    machine("board").join(head.address, "--token-file", here.token_file)
    assert f"Stopped the node with pid {head.pid}" in here.run("stop").stdout
    assert has_exited(head.pid)


@pytest.mark.skipif(os.geteuid() != 0, reason="gives a folder to another user")
def test_nothing_is_put_back_in_a_folder_that_another_user_has_taken(machine, folder, printed):
    folder.chmod(0o1777)  # Like /tmp. If done later, the node would restore the mode that it found.
    here = machine()
    started = here.start_head()
    ray.init(started.address)
    head = psutil.Process(started.pid)
    (folder / "theirs").mkdir()
    os.chown(folder / "theirs", 54321, -1)
    head.send_signal(signal.SIGSTOP)  # Or else it could put the folder back in between.
    wait_until(lambda: head.status() == psutil.STATUS_STOPPED)
    here.root.rename(folder / "ours")
    (folder / "theirs").rename(here.root)
    head.send_signal(signal.SIGCONT)
    try:
        wait_until(lambda: f"{here.root} now belongs to another user" in printed.err)
        wait_until(lambda: f"user 54321 has taken {here.root}" in printed.err)  # The journal's.
        assert os.listdir(here.root) == []
    finally:
        (folder / "ours").rename(here.root)
