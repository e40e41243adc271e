"""Machines on which a default installation has to work with no flags."""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import raylite
from support.mounts import start_with_mounts

OTHER_USER = 54321
JOB = """
    import numpy as np

    @ray.remote
    class Summer:
        def total(self, array):
            return int(array.sum())

    context = ray.init()
    ones = ray.remote(lambda: np.ones(64 << 20, np.uint8)).remote()
    assert ray.get(Summer.remote().total.remote(ones)) == 64 << 20
    print("session", context["session_dir"])
"""


def test_a_16_mb_dev_shm(start_python):
    setup = "mount -t tmpfs -o size=16m small /dev/shm"
    source = JOB + "    import os; assert not os.listdir(context['session_dir'] + '/spill')"
    assert start_with_mounts(start_python, setup, [sys.executable], source).finish().stderr == ""


def test_a_read_only_home(start_python, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    setup = f"mount -t tmpfs -o ro home '{home}'; cd '{home}'; export HOME='{home}'"
    assert start_with_mounts(start_python, setup, [sys.executable], JOB).finish().stderr == ""


def test_a_200_character_temp_directory(start_script, run_script, tmp_path, monkeypatch):
    folder = tmp_path / ("\xe9 " + "x" * 198)
    folder.mkdir()
    monkeypatch.delenv("RAYLITE_TMPDIR")
    monkeypatch.setenv("TMPDIR", str(folder))
    first = start_script(JOB + "    input()")
    session = first.wait_for("session")
    assert session.startswith(str(folder))
    assert run_script("print(ray.init('auto')['session_dir'])").stdout.strip() == session
    first.resume()
    assert first.finish().stderr == ""


def view_of_python(staging):
    """Shell commands that cover each closed folder above Python with an open one that has it."""
    needed = {Path(p).resolve() for p in (sys.base_prefix, sys.prefix, *raylite.__path__)}
    binds, covers, returns = [], set(), []
    for number, path in enumerate(sorted(needed)):
        if closed := [each for each in path.parents if not each.stat().st_mode & 0o001]:
            kept, original = f"{staging}/{number}", shlex.quote(str(path))
            binds.append(f"mkdir {kept}; mount --bind {original} {kept}")
            covers.add(f"mount -t tmpfs -o mode=755 cover {shlex.quote(str(closed[-1]))}")
            returns.append(f"mkdir -p {original}; mount --bind {kept} {original}")
    return "\n".join(["umask 022; cd /", *binds, *covers, *returns])


def test_a_second_user_beside_the_first(start_script, start_python, monkeypatch):
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv, to be another user")
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        os.chmod(shared, 0o1777)
        monkeypatch.delenv("RAYLITE_TMPDIR")
        monkeypatch.setenv("TMPDIR", shared)
        first = start_script(JOB + "    input()")
        session = first.wait_for("session")

        ids = [f"--reuid={OTHER_USER}", f"--regid={OTHER_USER}", "--clear-groups"]
        source = f"""
    for address in ("auto", {session!r}):
        try:
            ray.init(address)
        except ConnectionError as error:
            print(error)
    {JOB}"""
        command = ["setpriv", *ids, sys.executable]
        second = start_with_mounts(start_python, view_of_python(shared), command, source).finish()
        assert second.stderr == ""
        assert second.stdout.count("No raylite node of this user") == 2
        assert os.stat(second.wait_for("session")).st_uid == OTHER_USER
        first.resume()
        first.finish()


def test_a_node_starts_when_the_folder_of_libraries_was_put_first(run_script):
    run_script("""
        import os, sys, setproctitle

        sys.path.insert(0, os.path.dirname(setproctitle.__path__[0]))
        assert ray.get(ray.remote(lambda: 1).remote(), timeout=60) == 1
    """)
