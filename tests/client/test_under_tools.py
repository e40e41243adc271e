"""`init`'s daemon, and workers, under gdb and other tools, by environment variables alone."""

import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

import raylite as ray
from raylite._base.tracing import tracer_of
from raylite.exceptions import RayActorError, RaySystemError, WorkerCrashedError
from support import has_exited, wait_until
from support.debugging import needs_gdb

PROGRAM = """
import os
ray.init(num_cpus=1)
daemon = ray._client.runtime.current.node["pid"]
print("tracer", open(f"/proc/{daemon}/status").read().split("TracerPid:")[1].split()[0])
print("leaked", ray.get(ray.remote(lambda: [n for n in os.environ if "_DAEMON_" in n]).remote()))
print("mark", ray.get(ray.remote(lambda: os.environ.get("MARK")).remote()))
"""


@ray.remote
class Probe:
    def look(self):
        return os.getpid(), os.environ.get("MARK")


def with_variables(remote, **variables):
    return remote.options(runtime_env={"env_vars": variables})


def printed_command(read):
    return wait_until(lambda: re.search(r"\S*python\S* -u \S+entry.py raylite-\w+\n", read()))[0]


@needs_gdb
def test_the_daemon_of_init_runs_under_gdb(start_script):
    options = "-ex 'tbreak evl_run'"
    script = start_script(PROGRAM, env={**os.environ, "RAYLITE_DAEMON_GDB": options}).finish()
    assert int(script.wait_for("tracer")) and script.wait_for("leaked") == "[]"
    assert re.search(r"#\d+ .*Loop_\w+run.* at \S*pyx/node/loop.pyx:\d+", script.stdout)


def test_the_daemon_of_init_runs_under_a_wrapper_or_from_a_pasted_line(start_script, tmp_path):
    wrapper = f"sh -c 'MARK=wrapped \"$@\"; sleep 0.2; echo $? >{tmp_path}/summary' sh"
    script = start_script(PROGRAM, env={**os.environ, "RAYLITE_DAEMON_WRAP": wrapper}).finish()
    assert script.wait_for("mark") == "wrapped" and (tmp_path / "summary").exists()

    variables = {"RAYLITE_DAEMON_PRINT_COMMAND": "1", "MARK": "secret"}
    script = start_script(PROGRAM, env={**os.environ, **variables})
    line = printed_command(lambda: script.stderr)
    subprocess.run(line, shell=True, env={}, cwd="/", check=True, timeout=60)
    assert script.finish().wait_for("mark") == "secret" and "secret" not in script.stderr
    again = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert again.returncode == 1 and "Nothing waits for this command" in again.stderr


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("WRAP", "no-such-tool -q", ValueError, "no program 'no-such-tool'"),
        ("WRAP", "valgrind '", ValueError, "RAYLITE_DAEMON_WRAP=.* is not a shell's command"),
        ("WRAP", "false", RaySystemError, "`false` ended with status 1 before it ran the daemon"),
        ("GDB", "yes", ValueError, "RAYLITE_DAEMON_GDB='yes' is not a list of gdb's options"),
        ("PRINT_COMMAND", "yes", ValueError, "Set it to 1 or 0"),
    ],
)
def test_a_wrong_tool_fails_init(start, monkeypatch, name, value, error, message):
    monkeypatch.setenv(f"RAYLITE_DAEMON_{name}", value)
    with pytest.raises(error, match=message):
        start()


@needs_gdb
def test_chosen_workers_run_under_tools(start, printed):
    start()

    def fault():
        import ctypes

        assert tracer_of(os.getpid())
        ctypes.string_at(8, 2)

    with pytest.raises(WorkerCrashedError, match="killed by SIGSEGV"):
        ray.get(with_variables(ray.remote(max_retries=0)(fault), RAYLITE_WORKER_GDB="1").remote())
    wait_until(lambda: re.search(r"#\d+ .* at \S*pyx/client/execution.pyx:\d+", printed.out))

    wrapper = "sh -c 'MARK=wrapped \"$@\"; exit' sh"
    for env in ({}, {"py_executable": f"{shlex.quote(sys.executable)} -X utf8"}):
        actor = Probe.options(runtime_env={"env_vars": {"RAYLITE_WORKER_WRAP": wrapper}, **env})
        actor = actor.remote()
        pid, mark = ray.get(actor.look.remote())
        assert mark == "wrapped"
        ray.kill(actor)
        wait_until(lambda pid=pid: has_exited(pid))

    actor = with_variables(Probe, RAYLITE_WORKER_PRINT_COMMAND="1", MARK="secret").remote()
    line = printed_command(lambda: printed.err)
    with subprocess.Popen(f"exec {line}", shell=True, env={}) as pasted:
        assert ray.get(actor.look.remote()) == (pasted.pid, "secret")
        pasted.send_signal(signal.SIGKILL)
    with pytest.raises(RayActorError, match="Only the terminal that ran it knows how"):
        ray.get(actor.look.remote())

    # One whose line is never pasted must not keep its job from ending.
    actor = with_variables(Probe, RAYLITE_WORKER_PRINT_COMMAND="1").remote()
    wait_until(lambda: printed.err.count("entry.py raylite-") == 2)
    ray.kill(actor)
