"""Where the token and the journal go."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from raylite._base import state
from raylite._base.sessions import temp_root
from raylite._base.tokens import head_token, join_token
from support.mounts import start_with_mounts

TOKEN = b"0123456789abcdef-secret"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("RAYLITE_TMPDIR", "RAY_TMPDIR", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("RAYLITE_TOKEN", "RAYLITE_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name, folder in (("HOME", "home"), ("TMPDIR", "tmp")):
        (tmp_path / folder).mkdir()
        monkeypatch.setenv(name, str(tmp_path / folder))
    return tmp_path / "home"


def write(path, data):
    state.create_file(str(path), data)
    return Path(path)


def test_the_state_folder_follows_xdg_and_is_private(home, tmp_path, monkeypatch):
    for value, base in (("relative", home / ".local/state"), (tmp_path / "xdg", tmp_path / "xdg")):
        monkeypatch.setenv("XDG_STATE_HOME", str(value))
        token, path = head_token(temp_root(None), None)
        assert (
            path == f"{base}/raylite/cluster_token" and join_token(temp_root(None), None) == token
        )
        assert os.listdir(base / "raylite") == ["cluster_token"]
        assert (base / "raylite").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("way", ["--temp-dir", "RAYLITE_TMPDIR", "RAY_TMPDIR"])
def test_a_chosen_temp_folder_keeps_everything(home, tmp_path, monkeypatch, way):
    if way != "--temp-dir":
        monkeypatch.setenv(way, str(tmp_path / "tmp"))
    root = temp_root(str(tmp_path / "chosen") if way == "--temp-dir" else None)
    assert head_token(root, None)[1] == f"{root}/cluster_token"
    assert state.journal_folder(root, 7) == f"{root}/head-7" and not os.listdir(home)


def test_machines_that_share_a_home_have_a_journal_each_whatever_their_names(
    start_python, tmp_path
):
    source = """
        from raylite._base import sessions
        from raylite._base import state
        print(state.journal_folder(sessions.temp_root(None), 6379))
    """

    def folder_of(machine_id, name):
        (tmp_path / "id").write_text(machine_id)
        setup = f"mount -t tmpfs etc /etc; cp {tmp_path}/id /etc/machine-id"
        named = ["unshare", "--uts", "sh", "-ec", f'hostname {name}; exec "$@"', "sh"]
        script = start_with_mounts(start_python, setup, [*named, sys.executable], source)
        return script.finish().stdout.strip()

    folders = [folder_of(each, "one") for each in ("a" * 32, "b" * 32, "")]
    assert len(set(folders)) == 3 and "a" * 8 not in folders[0]
    assert [folder_of(each, "two") for each in ("a" * 32, "")] == folders[::2]


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("rmdir $HOME", "is missing"),
        ("chown 54321 $HOME", "another user's"),
        ("mount -t tmpfs -o ro home $HOME", "Read-only file system"),
        ("mount -t tmpfs -o size=4k home $HOME; printf x >$HOME/full", "No space left"),
    ],
    ids=["missing", "another user's", "read-only", "full"],
)
def test_without_a_usable_home_they_stay_in_the_temp_folder(start_python, home, setup, cause):
    source = """
        from raylite._base import tokens
        from raylite._base import sessions
        from raylite._base import state
        root = sessions.temp_root(None)
        token, path = tokens.head_token(root, None)
        assert tokens.join_token(root, None) == token
        print(path, state.journal_folder(root, 7))
    """
    script = start_with_mounts(start_python, setup, [sys.executable], source).finish()
    root = temp_root(None)
    assert script.stdout.split() == [f"{root}/cluster_token", f"{root}/head-7"]
    (warning,) = script.stderr.splitlines()
    assert cause in warning and "XDG_STATE_HOME" in warning
    assert not home.exists() or not os.listdir(home)


def test_a_token_in_the_temp_folder_wins_and_overwrites_no_other(home, capsys):
    root = temp_root(None)
    other, lasting = head_token(root, None)
    old = write(f"{root}/cluster_token", TOKEN)
    assert head_token(root, None) == (join_token(root, None), str(old)) == (TOKEN, str(old))
    assert Path(lasting).read_bytes().strip() == other and "differs" in capsys.readouterr().err

    Path(lasting).write_bytes(TOKEN)  # As after a move that was cut short.
    assert head_token(root, None) == (TOKEN, lasting) and not old.exists()


def test_the_journal_of_a_running_head_is_not_moved():
    root = temp_root(None)
    journal = write(f"{root}/head-7/journal.aof", b"records")
    with write(f"{root}/head-7/journal.lock", b"").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert state.journal_folder(root, 7) == f"{root}/head-7" and journal.exists()
    assert Path(state.journal_folder(root, 7), "journal.aof").read_bytes() == b"records"
    assert not journal.exists()


def test_a_new_token_survives_a_power_cut(start_python, tmp_path):
    """A copy of the image has only what had reached the disk."""
    mkfs = shutil.which("mkfs.ext4", path=f"{os.environ['PATH']}:/usr/sbin")
    if not mkfs or not os.access("/dev/loop-control", os.W_OK):
        pytest.skip("needs e2fsprogs and loop devices")
    subprocess.run([mkfs, "-q", tmp_path / "image", "8M"], check=True, capture_output=True)
    setup = f"cd {tmp_path}; mkdir after; mount -o loop,commit=600 image home"
    source = """
        import shutil, subprocess
        from raylite._base import tokens
        from raylite._base.sessions import temp_root
        token, _ = tokens.head_token(temp_root(None), None)
        shutil.copy("image", "copy")
        subprocess.run("mount -o loop copy after".split(), check=True)
        assert tokens.join_token("", "after/.local/state/raylite/cluster_token") == token
    """
    start_with_mounts(start_python, setup, [sys.executable], source).finish()
