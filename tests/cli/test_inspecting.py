"""The commands that look into a cluster. All share two nodes, and run in this process."""

import asyncio
import ctypes
import json
import os
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import raylite as ray
from raylite._base.exits import process_state
from raylite._base.logfile import RotatingLog
from raylite._cli import main
from raylite._client import runtime, state_queries
from raylite._protocol import queries
from raylite.cluster_utils import Cluster
from raylite.util import state
from raylite.util.state.exception import RayStateApiException
from support import PATIENCE_S, nodes, wait_until
from support.commands import Machine

FAR = {"num_cpus": 0, "resources": {"far": 0.01}}
HOSTILE = "a\x1b]0;title\x07\x9b2J\u202eb"
SPELT_OUT = r"a\x1b]0;title\x07\x9b2J\u202eb"


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    """The node that is not the head."""
    folder = tmp_path_factory.mktemp("nodes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYLITE_TMPDIR", str(folder))
        for name in ("RAYLITE_TOKEN", "RAYLITE_TOKEN_FILE", "RAYLITE_TLS"):
            patch.delenv(name, raising=False)
        cluster = Cluster(True, True, {"node_name": "chief", "node_timeout": 600})
        try:
            with pytest.MonkeyPatch.context() as its_own:
                its_own.setenv("RAYON_NUM_THREADS", "4096")
                node = cluster.add_node(node_name=f"far {HOSTILE}", resources={"far": 1})
            yield node
        finally:
            ray.shutdown()
            cluster.shutdown()
    nodes.check_no_tracebacks(folder)


@pytest.fixture
def command(far, capfd):
    """Returns the parsed JSON, or else stdout and stderr, in which no terminal code may be."""

    def command(*words, code=0, timeout=PATIENCE_S):
        try:
            ending = main([*map(str, words), f"--timeout={timeout}"])
        except SystemExit as error:
            ending = error.code
        out, err = capfd.readouterr()
        assert code in (ending, None), out + err
        assert (out + err).replace("\n", "").isprintable(), out + err
        return json.loads(out) if "--json" in words else out + err

    command.heard = []  # What this driver would have printed, kept apart from the commands' output.
    for kind in ("output", "report"):
        runtime.current.service.handlers[kind] = lambda *notice: command.heard.append(notice)
    return command


@ray.remote(**FAR)
class Resident:
    def say(self, text):
        print(text)
        return os.getpid()

    def keep(self, size):
        self.kept = ray.put(bytes(size))

    def call(self, other, method, *arguments):
        return ray.get(getattr(other, method).remote(*arguments))

    def die(self):
        os._exit(1)


@ray.remote(**FAR)
def in_native_code(library, pipe):
    """poll() is never restarted: any signal to this thread would make it return -1."""
    fd = os.open(pipe, os.O_RDWR)
    return library(None).poll((ctypes.c_int * 2)(fd, 0x10001), 1, -1)


def logs_of(node):
    return Path(node.get_session_dir_path(), "logs")


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: process_state(pid) == "stopped")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_stack_shows_native_code_and_coroutines_and_disturbs_nothing(command, far, gate, tmp_path):
    @ray.remote(num_cpus=0)
    class Waiter:
        async def wait_long(self):
            gate.arrivals.add()
            await asyncio.Event().wait()

    os.mkfifo(pipe := tmp_path / "pipe")
    holding = in_native_code.options(name="holds").remote(ctypes.PyDLL, pipe)
    blocked = in_native_code.options(name=HOSTILE).remote(ctypes.CDLL, pipe)
    waiter = Waiter.remote()
    waiter.wait_long.remote()
    gate.wait_for_arrivals()

    def polling():
        rows = [row for row in command("stack", "--json") if row["threads"]]
        lines = {row["title"]: (row, row["threads"][0]["frames"][-1]["source"]) for row in rows}
        found = {title: row for title, (row, line) in lines.items() if ".poll((" in (line or "")}
        return len(found) == 2 and found["task holds"]["holds_gil"] and found

    holder = wait_until(polling)["task holds"]
    assert holder["node_id"] == far.node_id
    assert holder["tasks"] == [{"task_id": holding.hex(), "name": "holds"}]
    text = command("stack")
    for part in ("holding the GIL", f"task {SPELT_OUT}\n", "actor Waiter\n", "in wait_long\n"):
        assert part in text, text
    assert "driver\n" in text and "fork_server.py" not in text
    assert "Waiter" not in command("stack", "--task", holding.hex())
    assert "fork_server.py" in command("stack", "--actor", "Waiter", "--all")
    assert "Nothing with the pid 1 is running" in command("stack", "--pid", 1, code=1)
    with paused(holder["pid"]):
        assert f"kill -CONT {holder['pid']}" in command("stack", "--pid", holder["pid"])

    pipe.write_text("go on")
    assert ray.get([holding, blocked], timeout=PATIENCE_S) == [1, 1]
    assert not list(state.get_log(pid=holder["pid"], suffix="err")) and not command.heard
    ray.kill(waiter)


def test_logs_are_found_by_file_worker_pid_actor_and_task(command, far):
    resident = Resident.options(name="talker").remote()
    said = [resident.say.remote(line) for line in ("one", "two")]
    pid = ray.get(said)[0]
    (file,) = (row for row in command("logs", "--json") if row["pid"] == pid)
    assert (file["node_id"], file["writer"]) == (far.node_id, "actor Resident")
    assert file["name"] in state.list_logs(node_id=far.node_id)["worker_out"]
    assert state.list_logs(glob_filter="daemon*") == {"daemon": ["daemon.log"]}
    actor = command("get", "actor", "talker", "--json")
    for subject in (
        [file["name"], "--node", far.node_id[:8]],
        ["--worker", actor["worker_id"]],
        ["--pid", pid],
        ["--actor", "talker"],
        ["actor", "--id", actor["actor_id"]],
        ["--task", said[0].hex()],
    ):
        assert command("logs", *subject).endswith("one\ntwo\n")
    assert "".join(state.get_log(pid=pid, tail=1)) == "two\n"
    assert command("logs", "--pid", pid, "--tail", 1, "--json") == {"line": "two"}
    assert "It is empty" in command("logs", "--pid", pid, "--err")

    resident.die.remote()
    wait_until(lambda: state.get_actor(actor["actor_id"]).state == "DEAD")
    assert "exited with code 1" in command("logs", "--pid", pid, "--err", "--follow")
    (logs_of(far) / "job-nightly.log").write_text("\x1b[31mred\x1b[0m\n")
    assert list(state.get_log(submission_id="nightly", filter_ansi_code=True)) == ["red\n"]


def test_following_goes_on_through_rotations_and_restarts(far):
    log = RotatingLog(str(logs_of(far) / "turning.log"), 8, 3)
    log.write(b"old\nlast\n")
    pieces = state.get_log(node_id=far.node_id, filename="turning.log", follow=True, tail=1)
    assert next(pieces) + next(pieces) == "last\n"
    for letter in "abcdefgh":
        log.write(letter.encode() * 6)
        assert next(pieces) == letter * 6
    pieces.close()

    resident = Resident.options(max_restarts=1).remote()
    pid = ray.get(resident.say.remote("before"))
    (actor,) = state.list_actors(filters=[("pid", "=", pid)])
    pieces = state.get_log(actor_id=actor.actor_id, follow=True, _interval=0.01)
    assert next(pieces).startswith("before")
    ray.kill(resident, no_restart=False)
    ray.get(resident.say.options(max_task_retries=-1).remote("after"))
    wait_until(lambda: "after" in next(pieces))
    ray.kill(resident)
    assert not "".join(pieces).strip()


def test_the_node_itself_serves_nothing_outside_its_log_folder(command, far):
    secret = logs_of(far).parent / "secret"
    secret.write_text("secret")
    (logs_of(far) / "link.log").symlink_to(secret)
    for name in ("../secret", str(secret), "link.log"):
        answers, _ = state_queries.ask(
            runtime.current, queries.ReadLog(name, None), node_id=far.node_id
        )
        assert answers[far.node_id][0][0] == b""
        with pytest.raises((ValueError, RayStateApiException), match=re.escape(name)):
            next(state.get_log(node_id=far.node_id, filename=name))
    assert "not the name of a log" in command("logs", "../secret", code=2)


def test_status_names_a_deadlock_and_what_waits_behind_it(command):
    resident = Resident.remote()
    stuck = resident.call.remote(resident, "say", "never")
    unfit = in_native_code.options(name=HOSTILE, resources={"unicorn": 1}).remote(None, None)

    def report():
        status = command("status", "--json")
        active = "".join(row["message"] for row in status["problems"] if row["is_active"])
        return "Deadlock" in active and "unicorn" in active and status

    status = wait_until(report)
    assert stuck.hex() in [row["task_id"] for row in status["waiting"]]
    assert status["resources"]["far"]["total"] == 1 and status["tasks"]["RUNNING_IN_RAY_GET"] == 1
    problems, _, waiting = command("status").partition("\nWaiting\n")
    assert "Deadlock" in problems and f"far {SPELT_OUT}" in problems
    assert "which is busy with Resident.call()" in waiting and SPELT_OUT in waiting
    assert "is blocked on the result of" in command("get", "task", stuck.hex())
    ray.kill(resident)
    ray.cancel(unfit)


def test_list_get_and_summary_show_a_failure(command, far):
    @ray.remote(**FAR)
    def fail(should):
        assert not should, f"line one\n{HOSTILE}"

    refs = [fail.options(name="fail").remote(number == 0) for number in range(3)]
    ray.wait(refs, num_returns=3)
    ours = "list", "tasks", "-f", "name=fail", "--filter", f"node_id={far.node_id[:12]}"
    assert len(command(*ours, "-f", "state!=failed", "--json")) == 2
    assert len(re.findall(" fail ", text := command(*ours, "--limit", 2))) == 2
    assert "more than 2" in text
    assert SPELT_OUT in command(*ours, "--detail")
    assert SPELT_OUT in command(*ours, "--detail", "--format", "table")
    assert "state: FAILED" in command("get", "tasks", refs[0].hex(), "--format", "yaml")
    counts = command("summary", "tasks", "--json")["cluster"]["summary"]["fail"]["state_counts"]
    assert counts == {"FINISHED": 2, "FAILED": 1}
    assert re.search(r"\nfail [- ]+2 +1\n", command("summary", "tasks"))

    group = ray.util.placement_group([{"far": 0.5}], name=HOSTILE)
    for kind in ("nodes", "jobs", "tasks", "objects", "workers", "placement-groups"):
        key = f"{kind[:-1].replace('-', '_')}_id"
        its_id = command("list", kind, "--json")[0][key]
        assert its_id[:12] in command("list", kind)
        assert f"{key}: {its_id}" in command("get", kind, its_id)
    ray.util.remove_placement_group(group)
    assert "failure" in command("list", "problems")
    assert "'state'" in command("list", "tasks", "-f", "stat=FAILED", code=2)
    assert "No task 'ab' is known" in command("get", "task", "ab", code=1)


def test_memory_says_who_holds_what(command, far):
    resident = Resident.remote()
    ray.get(resident.keep.remote(3 << 20))
    pid, ours = ray.get(resident.say.remote("")), ray.put(bytes(1 << 20))
    report = command("memory", "--json")
    assert [row["node_id"] == far.node_id for row in report["objects"][:2]] == [True, False]
    assert f"pid {pid} " in report["holders"][0]["holder"]
    assert report["holders"][0]["size_bytes"] >= 3 << 20
    assert (pid, "actor Resident") in [(row["pid"], row["title"]) for row in report["processes"]]
    assert re.search(rf"1.0 MiB .*{ours.hex()} .*pid {os.getpid()} \(driver\)", command("memory"))
    assert ours.hex() not in command("memory", "--node", far.node_id)
    assert re.search(r"\nput +\d+ +4.0 MiB +2\n", command("summary", "objects"))


def test_timeline_writes_or_prints_a_trace(command, tmp_path):
    ray.get(ray.remote(lambda: None).options(name="traced").remote())
    assert "Wrote" in command("timeline", tmp_path / "trace.json")
    for events in (
        json.loads((tmp_path / "trace.json").read_text()),
        command("timeline", "--json"),
    ):
        assert "traced" in [event["name"] for event in events if event["ph"] == "X"]
    assert "Cannot write" in command("timeline", tmp_path / "no/such", code=1)


def test_doctor_checks_each_node_with_that_nodes_own_settings(command, far):
    findings = command("doctor", far.address, "--json")["findings"]
    assert all((row["level"] == "ok") != bool(row["remedy"]) for row in findings)
    levels = {(row["node_id"], row["check"]): row["level"] for row in findings}
    for node in ray.nodes():
        assert levels[node["NodeID"], "task"] == levels[node["NodeID"], "reach"] == "ok"
    assert levels[None, "version skew"] == "ok"
    odd = [row["node_id"] for row in findings if "RAYON_NUM_THREADS=4096" in row["message"]]
    assert odd == [far.node_id] and levels[far.node_id, "thread variables"] == "warning"


def test_a_laptop_needs_only_the_token(far, start_python, tmp_path):
    token = Path(far.get_session_dir_path()).parent / "cluster_token"
    laptop = Machine(tmp_path / "laptop", start_python, RAYLITE_TOKEN=token.read_text())
    flags = "--address", far.address, f"--timeout={PATIENCE_S}"
    (logs_of(far) / "own.log").write_text("from afar\n")
    assert laptop.run("logs", "own.log", *flags).stdout == "from afar\n"
    assert laptop.run("doctor", *flags).stdout.count("went there and back intact") == 2


def test_a_paused_daemon_is_named_and_does_not_hang_a_command(command, far):
    with paused(far.pid):
        for name in ("status", "stack", "logs", "memory", "timeline", "doctor", "list jobs"):
            words = *name.split(), "--address", far.get_session_dir_path()
            assert f"kill -CONT {far.pid}" in command(*words, code=1, timeout=0.05)
        gap = f"\n  The node {far.node_id[:8]} (far {SPELT_OUT}) did not answer"
        wait_until(lambda: gap in command("status", timeout=0.5, code=None))


@pytest.mark.parametrize("local_mode", [False, True])
def test_a_plain_program_can_be_looked_into(command, start_script, tmp_path, local_mode):
    program = start_script(
        f"""
        import sys, time

        @ray.remote
        def dawdle():
            print("begun", flush=True)
            time.sleep(600)

        ray.init("local", num_cpus=1, local_mode={local_mode}, _temp_dir=sys.argv[1])
        ray.get(dawdle.remote())
        """,
        tmp_path,
    )
    wait_until(lambda: "begun" in program.stdout)
    here = "--temp-dir", tmp_path
    assert re.search(r"in dawdle\n", command("stack", *here))
    assert "1 running" in command("status", *here)
    assert "went there and back intact" in command("doctor", *here)
    assert program.stderr == ""
