"""`python -m raylite.start --block` as a service, and as PID 1 of a pid namespace."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import raylite as ray
from support import GLANCE_S, PATIENCE_S, has_exited, wait_until
from support.commands import SMALL
from support.servers import steady_port

UNIT = Path(ray.__file__).with_name("raylite.service")
TOKEN = {"RAYLITE_TOKEN": "sixteen or more characters"}
UNSHARE = "unshare", "--pid", "--kill-child", "--mount-proc"


@pytest.fixture
def boot(machine):
    """Starts the service as PID 1, and returns its `Script` and that process."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs root and util-linux, to make a pid namespace")
    box = machine("box", **TOKEN)

    def boot(*flags):
        command = *UNSHARE, sys.executable, "-m", "raylite.start", "--block", *SMALL, *flags
        script = box.python("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *command)
        (first,) = wait_until(psutil.Process(script.pid).children)
        return script, first

    return boot


def living():
    return [node for node in ray.nodes() if node["Alive"] and not node["IsHead"]]


def test_as_pid_1_it_waits_reaps_rejoins_and_drains(machine, boot, gate):
    port = steady_port()
    flags = f"--address=127.0.0.1:{port}", f"--node-manager-port={steady_port()}"
    flags += ('--resources={"box": 1}',)
    waiting, first = boot(*flags)
    assert "nothing listens" in waiting.wait_for(f"Waiting for the head at 127.0.0.1:{port}.")
    first.terminate()  # PID 1 gets only the signals that it handles.
    waiting.finish()

    service, first = boot(*flags)
    service.wait_for("Waiting for the head")
    head = machine(**TOKEN).start_head(f"--port={port}", "--num-cpus=0")
    service.wait_for("The node")

    inside = "nsenter", f"--target={first.pid}", "--pid"
    subprocess.run([*inside, "sh", "-c", "sleep 600 & exit"], check=True)
    (orphan,) = wait_until(lambda: [each for each in first.children() if each.name() == "sleep"])
    orphan.kill()
    wait_until(lambda: not psutil.pid_exists(orphan.pid))

    first.kill()  # As a loss of power does, this ends every process and cleans nothing up.
    service.close()
    wait_until(lambda: not psutil.pid_exists(first.pid) or has_exited(first.pid))
    service, first = boot(*flags)
    service.wait_for("The node")
    ray.init(head.address)
    wait_until(lambda: len(living()) == 1 and len(ray.nodes()) == 3)

    on_box = ray.remote(resources={"box": 0.5}, max_retries=0)
    made = ray.get(on_box(lambda: [ray.put(b"x" * 2**20)]).remote())
    running = on_box(lambda: gate.hold("finished")).remote()
    gate.wait_for_arrivals()
    first.terminate()
    wait_until(lambda: living()[0]["IsDraining"])
    gate.open()
    assert "it was drained" in service.finish().stdout and service.stderr == ""
    assert ray.get([running, *made], timeout=PATIENCE_S) == ["finished", b"x" * 2**20]


def test_it_follows_a_head_that_lost_its_journal_and_drains_by_force_if_it_must(machine, gate):
    here, port = machine(**TOKEN), steady_port()
    head = here.start_head(f"--port={port}", "--num-cpus=0")
    joining = "-m", "raylite.start", "--block", *SMALL, "--address", head.address
    stranger = machine("stranger", RAYLITE_TOKEN="another token, as long")
    assert "their tokens differ" in stranger.python(*joining).finish(1).stderr
    service = machine("box", **TOKEN).python(*joining)
    service.wait_for("The node")
    os.kill(head.pid, signal.SIGKILL)
    wait_until(lambda: "cannot be reached" in service.stdout)
    assert "for up to" not in service.stdout
    shutil.rmtree(here.root / f"head-{port}")
    ray.init(here.start_head(f"--port={port}", "--num-cpus=0").address)
    wait_until(living)

    actor = ray.remote(num_cpus=1)(type("Holder", (), {"hold": lambda _: gate.hold()})).remote()
    call = actor.hold.remote()
    gate.wait_for_arrivals()
    service.process.terminate()
    assert "the actor Holder" in service.wait_for("Forcing the drain. These would be lost:")
    wait_until(lambda: living()[0]["IsDraining"])
    assert not ray.wait([call], timeout=GLANCE_S)[0]
    service.process.terminate()
    service.finish()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(call, timeout=PATIENCE_S)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    text, count = re.subn("/opt/raylite/bin/python", sys.executable, UNIT.read_text())
    (tmp_path / UNIT.name).write_text(text)
    command = "systemd-analyze", "verify", "--man=no", tmp_path / UNIT.name
    done = subprocess.run(command, capture_output=True, text=True)
    assert (count, done.returncode) == (1, 0) and UNIT.name not in done.stdout + done.stderr
