"""Whoever outlives a daemon learns why it ended, and memory is blamed only with evidence."""

import os
import re
import signal
import subprocess
import sys

import pytest

import raylite as ray
from api.support import call
from raylite.exceptions import LocalRayletDiedError, OutOfMemoryError
from support import wait_until
from support.cgroups import child_cgroup
from support.commands import SMALL, Started
from support.mounts import start_with_mounts

LIMIT_BYTES = 200 << 20
BLOCK = "start", "--block", "--head", "--port=0", *SMALL


@pytest.fixture
def limited():
    with child_cgroup("memory", LIMIT_BYTES) as group:
        yield group


def volunteer(pid):
    """Make it the kernel's first choice."""
    with open(f"/proc/{pid}/oom_score_adj", "w") as file:
        file.write("1000")


def ending():
    """What this program is told, without the end of the log, which may speak of memory."""
    with pytest.raises(LocalRayletDiedError) as caught:
        wait_until(lambda: not ray.nodes())
    return str(caught.value).partition("Its log is")[0]


def last_words(command):
    """The same for a command. On a slow machine it has named the log before, while it waited."""
    return re.sub(r".*Still waiting.*\n", "", command.stderr).partition("Its log is")[0]


@pytest.fixture
def service(limited, machine):
    """A head in a cgroup of its own, to which this program is attached."""
    here = machine(RAYLITE_MEMORY_USAGE_THRESHOLD=1)
    command = here.begin(*BLOCK, preexec_fn=limited.enter)
    head = Started.by(command)
    ray.init(head.address)
    return command, head


def test_a_kill_for_memory_is_named_to_programs_and_by_the_service(service, limited):
    command, head = service
    volunteer(head.pid)
    subprocess.run([sys.executable, "-c", f"b'x' * {2 * LIMIT_BYTES}"], preexec_fn=limited.enter)
    for text in (ending(), last_words(command.finish(1))):
        assert "OOM killer" in text and limited.folder.name in text and "200.0 MiB" in text


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_earlier_kill_for_memory_is_not_blamed(service, number):
    command, head = service
    record = head.session / "oom_kills"
    before = wait_until(lambda: record.exists() and record.read_bytes())
    with pytest.raises(OutOfMemoryError, match="OOM killer"):
        ray.get(call.options(max_retries=0).remote(lambda: len(b"x" * (400 << 20))))
    wait_until(lambda: record.exists() and record.read_bytes() not in (before, b""))
    os.kill(head.pid, number)
    assert "has ended, and" in ending()
    said = last_words(command.finish(int(number == signal.SIGKILL)))
    assert "memory" not in said and ("killed by SIGKILL" in said) == (number == signal.SIGKILL)


@pytest.mark.parametrize(
    "starter",
    [
        ("-m", "raylite", "start", "--head", "--port=0", *SMALL),
        ("-c", "import raylite; raylite.init()"),
    ],
    ids=["start", "init"],
)
def test_a_kill_for_memory_during_the_start_is_named(limited, machine, tmp_path, starter):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif '_daemon.main' in str(sys.orig_argv): b'x' * {2 * LIMIT_BYTES}"
    )
    here = machine(PYTHONPATH=tmp_path)
    said = here.python(*starter, preexec_fn=limited.enter).finish(1).stderr
    assert "Before it answered, the raylite daemon was killed by the kernel's OOM killer" in said


FILL = "head -c 3000000 /dev/zero >$RAYLITE_TMPDIR/full 2>/dev/null || true"
SMALL_DISK = "mount -t tmpfs -o size=2m disk $RAYLITE_TMPDIR"


@pytest.mark.parametrize("lacking", ["token", "journal", "record"])
@pytest.mark.parametrize("flags", [(), ("--block",)], ids=["start", "block"])
def test_a_full_disk_is_named_at_the_start(start_python, folder, tmp_path, lacking, flags):
    places = {"token": f"--token-file={tmp_path}/token", "journal": f"--state-dir={tmp_path}/head"}
    places.pop(lacking, None)
    arguments = ["start", "--head", "--port=0", *SMALL, *flags, *places.values()]
    source = f"from raylite import _cli; raise SystemExit(_cli.main({arguments}))"
    script = start_with_mounts(start_python, f"{SMALL_DISK}; {FILL}", [sys.executable], source)
    said = script.finish(1).stderr
    assert "No space left" in said and str(folder) in said and "Traceback" not in said


def test_a_full_disk_is_named_when_it_keeps_a_daemon_from_logging_its_end(start_python, folder):
    source = f"""
        import os, signal
        from support import wait_until
        ray.init(num_cpus=0)
        os.system({FILL!r})
        os.kill(ray._client.runtime.current.daemon_pid, signal.SIGABRT)
        wait_until(lambda: not ray.nodes())
    """
    said = start_with_mounts(start_python, SMALL_DISK, [sys.executable], source).finish(1).stderr
    assert "SIGABRT" in said and "no space is left on the disk of its log" in said
