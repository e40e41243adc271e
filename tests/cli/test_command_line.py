"""`raylite start`, `stop`, `status` and `drain`, as a user types them."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import raylite as ray
from api.support import Counter, call, echo
from raylite import _cli
from raylite._base.sessions import Session
from raylite._client import discovery
from raylite._core.serialization.encoder import encode_plain
from support import PATIENCE_S, has_exited, wait_until
from support.commands import SMALL, Started

ON_THE_NODE = {"resources": {"far": 0.1}, "num_cpus": 0}
FAR = '--resources={"far": 1}'


@pytest.fixture
def command(machine, capsys):
    """Runs the command in this process, and returns all that it printed."""

    def command(*arguments, code=0):
        try:
            result = _cli.main(list(map(str, arguments)))
        except SystemExit as end:
            result = end.code
        text = "".join(capsys.readouterr())
        assert result == code, text
        return text

    return command


def test_what_the_head_prints_is_enough_to_join_and_to_attach(machine, tmp_path):
    head = Started.by(machine().python("-m", "raylite.start", "--head", "--port=0", *SMALL))
    copy = shutil.copy(re.search(r"Its token: +is in (\S+);", head.output)[1], tmp_path)
    typed = re.search(r"Add a node: +raylite (.*)", head.output)[1].replace("COPY", copy)
    flags = "--num-gpus=2", "--memory=1000", "--labels=zone=b,disk=ssd", "--node-name=far", FAR
    node = Started.by(machine("far").run(*shlex.split(typed), *SMALL, *flags))

    eval(re.search(r"Attach with: +(.*)", head.output)[1], {"raylite": ray})
    row = ray.nodes()[1]
    assert row["NodeName"] == "far" and row["NodeID"] in node.output
    assert row["Labels"].items() >= {"zone": "b", "disk": "ssd"}.items()
    expected = {"CPU": 1, "GPU": 2, "memory": 1000, "object_store_memory": 2**25, "far": 1}
    assert row["Resources"].items() >= expected.items()
    worker = psutil.Process(ray.get(call.options(**ON_THE_NODE).remote(os.getpid)))
    assert node.pid in [each.pid for each in worker.parents()]


def test_the_defaults_in_a_network_of_its_own(machine):
    """Port 6379 on every interface, and the interface's address even for a node told localhost."""
    setup = """
        ip link set lo up
        ip link add here type veth peer name there
        ip address add 10.9.8.7/24 dev here
        ip link set here up
    """
    unshare = ["unshare", "-n", "sh", "-ec"]
    try:
        subprocess.run([*unshare, setup], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make a network namespace: {error}")
    session = """
        "$0" -m raylite start --head --num-cpus=1 --node-ip-address=0.0.0.0
        "$0" -m raylite start --address=localhost:6379 --num-cpus=1 --node-manager-port=7000
        "$0" -m raylite status
        ! "$0" -m raylite status --address ray://10.9.8.7:10001
    """
    become = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
    shell = machine().python("-c", become, *unshare, setup + session, sys.executable).finish()
    assert re.search(r"10\.9\.8\.7:6379 .* head .*\n.* 10\.9\.8\.7:7000 .* alive", shell.stdout)
    assert "no separate port for clients" in shell.stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("start", "either --head"),
        ("start --head --address=127.0.0.1:1", "either --head"),
        ("start --address=127.0.0.1", "HOST:PORT"),
        ("start --address=127.0.0.1:1 --port=5", "--node-manager-port"),
        ("start --address=127.0.0.1:1 --state-dir=x", "--state-dir applies only with --head"),
        ("start --head --port=70000", "not 70000"),
        ("start --head --port=0 --node-timeout=0", "above 0"),
        ("start --head --port=0 --labels=zone", "zone=a"),
        ("start --head --port=0 --resources=[1]", "must be a dict"),
        ("start --head --port=0 --object-store-memory=5", "in bytes"),
        ("start --head --port=0 --autoscaling-config=x.yaml", "no autoscaler"),
        ("start --head --port=0 --rediss redis://me:secret@host", "redis://***host"),
        ("start --head --port=0 --redis=redis://127.0.0.1:1 --redis-password=x", "in the URL"),
        ("stop --grace-period=-1", "0 or more"),
        ("status --address=local", "names no running cluster"),
        ("drain", "Name the node"),
        ("drain a --node-id=b", "Name one node"),
    ],
)
def test_a_mistake_in_the_command_is_named_and_starts_nothing(command, folder, arguments, text):
    name, *flags = arguments.split()
    local = ["--node-ip-address=127.0.0.1"] if name == "start" else []
    assert text in command(name, *local, *flags, code=2)
    assert not list(folder.rglob("session_*"))


def test_rays_other_flags_are_ignored_with_one_warning(machine):
    harmless = "--metrics-export-port=8080 --min-worker-port 10002 --no-redirect-output -v"
    quiet = "--include-dashboard=false --disable-usage-stats"
    head = machine().start_head(*harmless.split(), *quiet.split())
    assert re.findall("Warning: .*", head.output) == [
        "Warning: raylite has no use for --metrics-export-port, --min-worker-port, "
        "--no-redirect-output, -v, and goes on without."
    ]


def test_a_start_that_fails_says_why_and_leaves_nothing_running(machine, command, tmp_path):
    start = "start", "--head", *SMALL
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert command(*start, f"--port={port}", code=1).startswith(
            f"raylite start: Cannot listen on 127.0.0.1:{port}: the port is taken"
        )
    for flag in ("--state-dir", "--temp-dir", "--token-file", "--object-spilling-directory"):
        assert f"{tmp_path}/file" in command(*start, "--port=0", flag, tmp_path / "file/x", code=1)
    machine().start_head(f"--state-dir={tmp_path}/state")
    start = *start, "--port=0", f"--state-dir={tmp_path}/state"
    assert re.match("raylite start: Another head .* --state-dir", command(*start, code=1))
    command("stop")
    assert "Give the head's HOST:PORT" in command("start", "--address=auto", code=1)
    assert "No node of yours" in command("stop")


def test_stop_ends_only_the_nodes_that_it_recorded(machine, command, start_script, tmp_path):
    here = machine()
    head = here.start_head()
    node, elsewhere = here.join("auto"), machine("other").start_head()
    program = start_script("""
        ray.init("local", num_cpus=1)
        print("ready")
        input()
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
    """)
    program.wait_for("ready")
    with ray.init("auto"):
        actor = Counter.options(lifetime="detached").remote()
        worker = ray.get(actor.call.remote(os.getpid))
    # The record of a node that is gone, whose pid has passed to another program.
    stale = shutil.copytree(
        node.session, here.root / "session_0", ignore=shutil.ignore_patterns("socket")
    )
    record = discovery.node_record(Session(str(stale)))
    (stale / "node").write_bytes(encode_plain({**record, "pid": program.pid}))
    os.kill(node.pid, signal.SIGSTOP)

    text = command("stop")
    assert re.findall(r"pid (\d+)", text) == [str(node.pid), str(head.pid)]
    assert all(map(has_exited, (head.pid, node.pid, worker))) and not has_exited(elsewhere.pid)
    assert "is dead: it was stopped" in head.log
    program.resume()
    program.finish()
    assert "No node of yours" in command("stop")
    command("stop", "--force", "--temp-dir", elsewhere.session.parent)
    assert has_exited(elsewhere.pid) and "Stopping" not in elsewhere.log


def test_stop_ends_a_node_that_waits_to_join_again(machine, command):
    there = machine("head")
    head = there.start_head("--node-timeout=1")
    node = machine().join(head.address, "--token-file", there.token_file)
    os.kill(node.pid, signal.SIGSTOP)
    wait_until(lambda: "is dead" in head.log)
    os.kill(node.pid, signal.SIGCONT)
    wait_until(lambda: "Stopping" in node.log)
    os.kill(head.pid, signal.SIGSTOP)
    session = Session(str(node.session))
    wait_until(lambda: "raylite._daemon.main" in Path(f"/proc/{node.pid}/cmdline").read_text())
    wait_until(session.is_live)
    assert "Warning" not in command("stop")
    assert has_exited(node.pid)


def test_block_outlasts_a_hangup_under_nohup_but_its_node_does_not_outlast_it(machine):
    blocked = machine().begin(
        *("start", "--head", "--port=0", "--block", *SMALL),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )
    head = Started.by(blocked)
    os.kill(blocked.pid, signal.SIGHUP)
    with ray.init(head.address):
        assert ray.get(echo.remote(1)) == 1
    blocked.close()
    wait_until(lambda: has_exited(head.pid))
    assert "the program that started it has ended" in head.log


def test_status_shows_nodes_use_groups_and_what_waits(machine, command):
    here = machine()
    head = here.start_head("--node-name=chief")
    os.kill(here.join(head.address, "--node-name=gone").pid, signal.SIGKILL)
    ray.init(head.address)
    wait_until(lambda: not ray.nodes()[1]["Alive"])
    assert ray.util.placement_group([{"CPU": 0.25}] * 2, name="pair").wait(PATIENCE_S)
    waiting = echo.options(resources={"unicorn": 1}).remote(1)
    wait_until(lambda: "unicorn" in command("status").partition("Waiting")[2])

    laptop = machine("laptop")
    text = laptop.run("status", "--address", head.address, "--token-file", here.token_file).stdout
    for pattern in (
        r"Nodes \(1 alive\)",
        rf"{head.address} +chief +head ",
        r"gone +dead +its daemon was killed",
        r"\n  CPU +0.5 of 1\n",
        r"pair +CREATED +PACK +2 x \{CPU: 0.25\}",
    ):
        assert re.search(pattern, text), text
    assert not list(laptop.root.glob("session_*"))  # They would push real sessions' logs out.
    del waiting


def test_drain_on_the_nodes_own_machine_waits_for_its_work_and_keeps_its_objects(machine, gate):
    here, far = machine(), machine("far")
    head = here.start_head()
    node = far.join(head.address, FAR, "--token-file", here.token_file)
    ray.init(head.address)
    made_there = ray.get(call.options(**ON_THE_NODE).remote(lambda: [ray.put(bytes(300_000))]))
    running = call.options(**ON_THE_NODE, max_retries=0).remote(gate.hold, "done")
    gate.wait_for_arrivals()

    interrupted = far.begin("drain")
    wait_until(lambda: ray.nodes()[1]["IsDraining"])
    os.killpg(interrupted.pid, signal.SIGINT)
    assert interrupted.finish(130).stderr == ""
    assert " draining " in far.run("status").stdout  # Looking on must not call the drain off.
    drain = far.begin("drain")
    drain.wait_for("Draining")
    gate.open()
    assert "has left the cluster" in drain.finish().stdout
    wait_until(lambda: has_exited(node.pid))
    assert ray.get([running, *made_there]) == ["done", bytes(300_000)]


def test_drain_refuses_to_lose_anything_unless_forced(machine, command):
    here = machine()
    head = here.start_head("--node-name=chief")
    node = here.join(head.address, FAR, "--node-name=far")
    ray.init(head.address)
    actor = Counter.options(**ON_THE_NODE).remote()
    ray.get(actor.add.remote())

    assert "No living node matches 'near'" in command("drain", "near", code=1)
    assert "2 nodes match" in command("drain", "127.0.0.1", code=1)
    assert "It is the head" in command("drain", "chief", code=1)
    assert re.search("Counter.* cannot restart.*--force", command("drain", "far", code=1))
    assert ray.get(actor.add.remote()) == 2

    node_id = ray.nodes()[1]["NodeID"]
    reason = "--reason=DRAIN_NODE_REASON_PREEMPTION"
    assert "has left" in command("drain-node", "--node-id", node_id, reason, "--force")
    wait_until(lambda: has_exited(node.pid))
    with pytest.raises(ray.exceptions.ActorDiedError, match="drained"):
        ray.get(actor.add.remote())
