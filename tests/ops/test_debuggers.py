"""`raylite start` under tools, and `raylite debug`, with a real gdb."""

import os
import re
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import raylite as ray
from raylite._base import tracing
from support import has_exited, wait_until
from support.commands import SMALL, Started
from support.debugging import is_paused_by_debugger, needs_gdb

TIMEOUT_S = 2
HEAD = "start", "--head", "--port=0", *SMALL


@ray.remote(num_cpus=0, resources={"far": 0.1})
class Tällier:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def living():
    return sum(node["Alive"] for node in ray.nodes())


def heartbeat_proxy_of(node):
    for each in psutil.Process(node.pid).children():
        with suppress(psutil.NoSuchProcess):
            if "raylite::heartbeat-proxy" in each.cmdline():
                return each.pid


def pause(machine, node, *commands):
    """Attach gdb, which runs the commands, and then waits at its prompt."""
    gdb = machine.begin(
        "debug", node.pid, *(f"-ex={each}" for each in commands), r"-ex=echo held\n"
    )
    gdb.wait_for("held")
    assert is_paused_by_debugger(node.pid)
    return gdb


def outlast_timeout():
    time.sleep(1.5 * TIMEOUT_S)


@needs_gdb
def test_a_cluster_survives_pauses_but_only_while_the_debugger_lives(machine, gate, printed):
    here = machine()
    head = here.start_head(f"--node-timeout={TIMEOUT_S}")
    node = here.join(head.address, '--resources={"far": 1}', "--num-cpus=0")
    ray.init(head.address)
    assert "2 daemons could be meant" in here.run("debug", code=1).stderr
    tallier = Tällier.remote()
    assert ray.get(tallier.add.remote()) == 1

    @ray.remote
    def hold():
        return gate.hold()

    running = hold.remote()
    gate.wait_for_arrivals()
    queued = hold.options(num_cpus=0.5).remote()
    large = ray.put(np.zeros(1 << 20, np.uint8))

    gdb = pause(here, head, "bt", "raylite")
    shown = gdb.stdout
    assert re.search(r"#\d+ .*Loop_\w+run.* at \S*pyx/node/loop.pyx:\d+", shown)
    assert re.search(rf"Queue for CPU=0.5 .*: 1 queued.*\n +{queued.hex()} \S*hold QUEUED", shown)
    assert re.search(rf"Worker \d+ \(pid \d+\): busy\n +{running.hex()} \S*hold SENT", shown)
    assert re.search(rf"{large.hex()} refs=1 1048\d+ bytes in memory", shown)
    assert re.search(r"Actor \S*Tällier \w+ ALIVE", shown)
    assert f"SUBMIT from pid {os.getpid()}: {queued.hex()}" in shown
    assert tracing.describe_refusal(head.pid).startswith(f"Process {gdb.pid} is attached")
    gate.open()
    outlast_timeout()
    gdb.process.stdin.close()
    gdb.finish()
    assert ray.get([running, queued, tallier.add.remote()]) == [None, None, 2]

    gdb = pause(here, node, "raylite workers")
    assert re.search(r"actor \S*Tällier: idle", gdb.stdout)
    wait_until(lambda: printed.err.count("is in a debugger") == 2)
    waiting = tallier.add.remote()
    outlast_timeout()
    assert living() == 2
    heartbeat_proxy = wait_until(lambda: heartbeat_proxy_of(node))
    gdb.process.kill()
    assert ray.get(waiting) == 3
    wait_until(lambda: has_exited(heartbeat_proxy))
    assert "cannot be reached" not in node.log
    os.kill(node.pid, signal.SIGSTOP)
    wait_until(lambda: living() == 1)
    os.kill(node.pid, signal.SIGKILL)


@needs_gdb
def test_a_node_started_under_gdb_survives_a_breakpoint(machine):
    here = machine()
    head = here.start_head(f"--node-timeout={TIMEOUT_S}")
    source = (Path(__file__).parents[2] / "pyx/node/outbox.pyx").read_text()
    line = source[: source.index("frame.ticket = task.ticket")].count("\n") + 1
    flags = "--address", head.address, *SMALL, '--resources={"far": 1}'
    terminal, theirs = os.openpty()
    # Cython gives some of the code that imports a module the numbers of unrelated lines.
    stop = f'break outbox.pyx:{line} if $_caller_matches(".*send_task", 0)'
    gdb = here.begin("start", *flags, f"--gdb=-ex '{stop}'", stdin=theirs)
    try:
        node = Started.by(gdb)
        assert tracing.tracer_of(node.pid) == gdb.pid
        ray.init(head.address)
        wait_until(lambda: heartbeat_proxy_of(node))
        count = Tällier.remote().add.remote()
        wait_until(lambda: re.search(r"Breakpoint 1[.\d]*, .*pyx/node/outbox.pyx:\d+", gdb.stdout))
        outlast_timeout()
        os.write(terminal, b"delete 1\ncontinue\n")
        assert ray.get(count) == 1 and living() == 2
        ray.shutdown()
        here.run("stop")
        os.write(terminal, b"quit\n")
        gdb.finish()
    finally:
        os.close(terminal)
        os.close(theirs)


def test_a_wrapper_runs_the_daemon_itself_and_gets_its_status(machine, tmp_path):
    wrapper = f"--wrap=sh -c 'echo $$ >{tmp_path}/pid; exec \"$@\"' sh"
    command = machine().begin(*HEAD, wrapper)
    head = Started.by(command)
    assert head.pid == int((tmp_path / "pid").read_text())

    port = head.address.rpartition(":")[2]
    second = machine().run(*HEAD, f"--port={port}", "--wrap=env", code=1)
    assert second.stderr.count("the port is taken") == 1 and second.stdout == ""
    os.kill(head.pid, signal.SIGINT)
    command.finish()


def test_a_printed_command_works_in_another_shell_and_has_no_secret(machine, tmp_path):
    here = machine(RAYLITE_TOKEN="s3cret" * 8)
    flags = '--resources={"it\'s": 2}', "--state-dir", "state", "--redis-password=s3cret"
    printing = here.begin(*HEAD, *flags, "--print-command", cwd=tmp_path).finish()
    assert "s3cret" not in printing.stdout + printing.stderr
    assert "$RAYLITE_TOKEN is left out" in printing.stderr and printing.stdout.count("\n") == 1

    paste = "import os, sys; os.execve('/bin/sh', ['sh', '-c', sys.argv[1]], eval(sys.argv[2]))"
    pasted = here.python("-c", paste, f"exec {printing.stdout}", {"RAYLITE_TOKEN": "s3cret" * 8})
    head = Started.by(pasted)
    ray.init(str(head.session))
    assert ray.cluster_resources()["it's"] == 2 and (tmp_path / "state").is_dir()
    ray.shutdown()
    here.run("stop")
    pasted.finish()

    for url in ("redis://s3cret@127.0.0.1:1", "redis://127.0.0.1:1?password=s3cret"):
        refused = here.run(*HEAD, "--redis", url, "--print-command", code=2)
        assert "RAYLITE_REDIS_PASSWORD" in refused.stderr and "s3cret" not in refused.stderr
    show = "--wrap=sh -c 'echo $RAYLITE_REDIS_PASSWORD; echo \"$@\"' sh"
    wrapped = here.run(*HEAD, "--redis=redis://me:s3cret%21@127.0.0.1:1", show).stdout.split("\n")
    assert wrapped[0] == "s3cret!" and "--redis=redis://me@127.0.0.1:1 " in wrapped[1]


@needs_gdb
@pytest.mark.skipif(
    os.geteuid() or not shutil.which("setpriv"), reason="Needs root and util-linux."
)
def test_a_refusal_to_attach_names_yama(machine, tmp_path):
    """A command with fewer capabilities than the daemon is refused, as Yama would refuse it."""
    here = machine()
    here.start_head("--num-cpus=0")
    code = (
        f"import raylite._base.tracing as t; t.PTRACE_SCOPE = '{tmp_path}/scope'\n"
        "from raylite._cli import main; exit(main(['debug']))"
    )
    drop = "import os, sys; os.execvp('setpriv', ['setpriv', *sys.argv[1:]])"
    for scope, said in (("0", "not the cause"), ("2", "2, which admits only")):
        (tmp_path / "scope").write_text(f"{scope}\n")
        command = here.python("-c", drop, "--bounding-set=-sys_ptrace", sys.executable, "-c", code)
        text = command.finish(1).stderr
        assert f"kernel.yama.ptrace_scope is {said}" in text and "sudo gdb" in text
