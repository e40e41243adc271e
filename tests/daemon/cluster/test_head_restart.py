"""The head is killed and started again, with its tables in a file or in Redis."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

import raylite
from raylite._base.sessions import Session
from raylite._client import discovery
from raylite._daemon.head.startup import open_journal
from raylite._protocol import handshake
from raylite.cluster_utils import Cluster
from raylite.exceptions import ActorDiedError, GetTimeoutError, OwnerDiedError, RaySystemError
from raylite.experimental.internal_kv import _internal_kv_del as kv_delete
from raylite.experimental.internal_kv import _internal_kv_get as kv_get
from raylite.experimental.internal_kv import _internal_kv_put as kv_put
from raylite.job_submission import JobSubmissionClient
from raylite.util import get_placement_group, placement_group, placement_group_table, state
from raylite.util import remove_placement_group as remove_group
from raylite.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import GLANCE_S, PATIENCE_S, has_exited, nodes, wait_until
from support.commands import SMALL
from support.residents import Counter, are_numbers, call, counter, get, living_ids, numbers
from support.servers import Redis, steady_port

FIXTURE = Path(__file__).parents[2] / "fixtures" / "journal-v1.aof"
LARGE = 3 << 20
HOLDS_B = """
import sys, time, raylite
raylite.init(sys.argv[1])
rest = {"b": raylite.available_resources()["b"]}
raylite.get(raylite.remote(lambda: time.sleep(600)).options(num_cpus=0, resources=rest).remote())
"""


class Setup:
    """A head, and the nodes "a" and "b". This program is a driver on "a"."""

    def __init__(self, cluster, state_dir, **settings):
        self.cluster = cluster
        self.journal = state_dir / "journal.aof"
        self._settings = {"port": steady_port(), "state_dir": str(state_dir), **settings}
        self.start_head()
        self.a, self.b = (cluster.add_node(resources={name: 1}) for name in "ab")
        self.attach(self.a)

    def attach(self, node):
        raylite.shutdown()
        raylite.init(node.get_session_dir_path(), namespace="tests")

    def start_head(self, **changes):
        self.head = self.cluster.add_node(resources={"head": 1}, **{**self._settings, **changes})

    def kill_head(self):
        self.cluster.remove_node(self.head, allow_graceful=False)

    def restart_head(self):
        self.kill_head()
        self.start_head()


@pytest.fixture
def set_up(cluster, tmp_path):
    return lambda **settings: Setup(cluster, tmp_path / "state", **settings)


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture(params=["file", "Redis with TLS"])
def redis_url(request, tmp_path):
    if request.param == "file":
        yield None
    else:
        with Redis(tmp_path, "--tls-auth-clients", "yes", use_tls=True) as server:
            yield f"{server.url}&ssl_certfile={tmp_path}/redis.pem"


def detached(place, count=0, **options):
    actor = counter(place, count, lifetime="detached", **options)
    assert get(actor.step.remote()) == count + 1
    return actor


def step(name):
    return get(raylite.get_actor(name).step.remote())


def kill(*names):
    for name in names:
        raylite.kill(raylite.get_actor(name))


def node_id_in(group, index):
    strategy = PlacementGroupSchedulingStrategy(group, index)
    task = raylite.remote(lambda: Counter().node_id())
    return get(task.options(scheduling_strategy=strategy).remote())


def test_the_tables_outlive_the_head(redis_url, set_up, folder):
    setup = set_up(redis=redis_url)
    detached("b", name="survivor")
    detached("head", 10, name="restarted", max_restarts=1)
    raylite.kill(detached("b", name="killed"))
    bundles = [{"CPU": 1, "b": 0.1}, {"CPU": 1, "head": 0.1}]
    get(placement_group(bundles, name="pair", lifetime="detached").ready())
    kv_put("kept", b"1"), kv_put("deleted", b"2"), kv_delete("deleted")
    assert setup.journal.exists() == (redis_url is None)

    setup.restart_head()
    setup.attach(setup.head)
    assert (kv_get("kept"), kv_get("deleted")) == (b"1", None)
    assert (step("survivor"), step("restarted")) == (2, 11)
    with pytest.raises(ValueError, match="killed"):
        raylite.get_actor("killed")
    group = get_placement_group("pair")
    assert [node_id_in(group, index) for index in (0, 1)] == [setup.b.node_id, setup.head.node_id]
    assert placement_group_table(group)["state"] == "CREATED"
    assert living_ids() == {node.node_id for node in (setup.head, setup.a, setup.b)}
    assert not any("secret" in text for text in nodes.daemon_logs(folder).values())
    kill("survivor", "restarted")
    remove_group(group)


def test_other_nodes_work_while_the_head_is_away(set_up, gate, attempts, printed):
    setup = set_up()
    ids = {setup.a.node_id, setup.b.node_id}
    ordinary, survivor = counter("b", name="ordinary"), detached("b", name="survivor")
    assert get(ordinary.step.remote()) == 1
    held_on_b = call("b", lambda: gate.hold(attempts.add()))
    held_on_head = call("head", gate.hold, "again")
    gate.wait_for_arrivals(2)

    setup.kill_head()
    gate.open()
    assert get(held_on_b) == 1
    assert get([ordinary.step.remote(), survivor.step.remote()]) == [2, 2]
    assert are_numbers(get(call("b", numbers, LARGE)), LARGE)
    assert get(counter("b", 5).step.remote()) == 6
    needs_head = call("b", lambda: kv_put("late", b"1"))
    with pytest.raises(GetTimeoutError):
        raylite.get(needs_head, timeout=GLANCE_S)
    wait_until(lambda: f"The head at {setup.cluster.address} cannot be reached" in printed.err)

    setup.start_head()
    assert get([held_on_head, needs_head]) == ["again", False]
    assert (step("ordinary"), step("survivor"), attempts.count) == (3, 3, 1)
    assert living_ids() == ids | {setup.head.node_id}
    wait_until(lambda: "The head can be reached again" in printed.err)
    kill("survivor")


def test_what_lived_on_the_head_is_rebuilt_or_named_as_lost(set_up):
    setup = set_up()
    mortal = detached("head", name="mortal")
    made_there = call("head", numbers, LARGE)
    (owned_there,) = get(call("head", lambda: [raylite.put(numbers(LARGE))]))
    raylite.wait([made_there], fetch_local=False)

    setup.restart_head()
    assert are_numbers(get(made_there), LARGE)
    with pytest.raises(OwnerDiedError, match="the head was restarted"):
        get(owned_there)
    with pytest.raises(ActorDiedError, match="head was restarted"):
        get(mortal.step.remote())
    with pytest.raises(ValueError, match="mortal"):
        raylite.get_actor("mortal")


def test_deaths_while_the_head_is_away_are_made_good(set_up):
    setup = set_up()
    lost_worker = detached("a", 10, name="lost worker", max_restarts=1)
    lost_node = detached("b", 20, name="lost node", max_restarts=1, max_task_retries=1)
    group = placement_group([{"CPU": 1, "b": 0.1}])
    get(group.ready())
    pid = get(lost_worker.pid.remote())

    setup.kill_head()
    os.kill(pid, signal.SIGKILL)
    setup.cluster.remove_node(setup.b, allow_graceful=False)
    pending = lost_node.step.remote()
    setup.start_head(node_timeout=600)  # The closed port shows that "b" is dead.
    spare = setup.cluster.add_node(resources={"b": 1})
    assert (get(pending), step("lost worker")) == (21, 11)
    assert node_id_in(group, 0) == spare.node_id
    kill("lost worker", "lost node")
    remove_group(group)


def test_no_answered_write_is_lost_to_kills_at_any_moment(set_up, gate):
    def write():
        actors = []
        while not gate.opened.exists():
            key = str(len(actors))
            kv_put(key, key)
            actors.append(counter("b", name=key, lifetime="detached"))
            assert get(actors[-1].step.remote()) == 1
            gate.arrivals.add()
        return len(actors)

    setup = set_up()
    writer = call("b", write, max_retries=0)
    for _ in range(4):
        goal = gate.arrivals.count + 2
        wait_until(lambda: gate.arrivals.count >= goal or raylite.wait([writer], timeout=0)[0])  # noqa: B023
        setup.restart_head()
    gate.open()
    keys = [str(number) for number in range(get(writer))]
    assert [(kv_get(key).decode(), step(key)) for key in keys] == [(key, 2) for key in keys]
    kill(*keys)


def test_a_write_that_was_stored_and_not_answered_counts_once(network, cluster):
    machines = head, node = network.add_machine(), network.add_machine()
    for machine, options in zip(machines, [{"port": 7000, "node_timeout": 600}, {}], strict=True):
        with machine.entered():
            last = cluster.add_node(node_ip_address=None, **options)
    raylite.init(last.get_session_dir_path())
    assert kv_get("lock") is None
    journal = Path(last.get_session_dir_path()).parent / "head-7000" / "journal.aof"
    node.drop(head, "ip length > 110")  # Bare acknowledgements and pings get through.
    with ThreadPoolExecutor() as threads:
        was_taken = threads.submit(kv_put, "lock", b"mine", overwrite=False)
        wait_until(lambda: b"mine" in journal.read_bytes() and node.dropped_count())
        cluster.remove_node(cluster.head_node, allow_graceful=False)
        # The head's kernel would still deliver the answer, until a ping makes it reset the link.
        wait_until(lambda: not head.run("ss --no-header --tcp state fin-wait-1"))
        network.heal()
        with head.entered():
            cluster.add_node(node_ip_address=None, port=7000)
        assert was_taken.result() is False


def test_a_node_says_why_the_new_head_refuses_it(set_up, tmp_path, printed):
    setup = set_up()
    setup.kill_head()
    setup.start_head(token_file=str(tmp_path / "another_token"))
    wait_until(lambda: "tokens differ" in printed.err)
    setup.restart_head()
    assert get(call("head", lambda: 1)) == 1


def test_a_torn_last_record_is_dropped(set_up):
    setup = set_up()
    detached("b", name="survivor")
    kv_put("whole", b"1"), kv_put("torn", b"x" * 1000)
    setup.kill_head()
    os.truncate(setup.journal, setup.journal.read_bytes().rindex(b"x" * 500))
    setup.start_head()
    assert (kv_get("whole"), kv_get("torn"), step("survivor")) == (b"1", None, 2)
    wait_until(lambda: "Dropped an unfinished write" in nodes.log_of(setup.head))
    kv_put("later", b"2")
    setup.restart_head()
    assert (kv_get("whole"), kv_get("later")) == (b"1", b"2")
    kill("survivor")


def test_nodes_join_anew_if_the_journal_is_gone(set_up):
    setup = set_up()
    old_ids = living_ids()
    raylite.shutdown()
    setup.kill_head()
    setup.journal.unlink()
    setup.start_head()
    setup.attach(setup.head)
    assert get([call(place, lambda: 1) for place in "ab"]) == [1, 1]
    assert not living_ids() & old_ids
    assert "the head began a new cluster" in nodes.log_of(setup.a)


def test_a_node_that_begins_anew_never_looks_ended(set_up):
    setup = set_up()
    session = Session(setup.a.get_session_dir_path())
    first_id = discovery.node_record(session)["node_id"]
    raylite.shutdown()
    setup.kill_head()
    setup.journal.unlink()

    def watch():
        deadline = time.monotonic() + PATIENCE_S
        while discovery.node_record(session).get("node_id", first_id) == first_id:
            assert session.is_live() and time.monotonic() < deadline

    with ThreadPoolExecutor() as threads:
        watching = threads.submit(watch)
        setup.start_head()
        watching.result()


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 1 MiB, where `Setup` keeps the journal."""
    disk = tmp_path / "state"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk]).returncode:
        pytest.skip("needs the right to mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(1 << 20))


@pytest.mark.parametrize("store", ["file", "Redis"])
def test_changes_wait_for_the_journal_and_all_else_goes_on(request, store, machine, printed):
    if store == "file":
        disk = request.getfixturevalue("small_disk")
        begin, end, remedy = partial(fill, disk), (disk / "filler").unlink, "Make room"
        url = None
    else:
        redis = request.getfixturevalue("redis")
        begin, end, remedy = redis.kill, redis.start, "Start that server again"
        url = redis.url
    setup = request.getfixturevalue("set_up")(node_timeout=2, redis=url)  # It ends first.
    laptop = machine("laptop", RAYLITE_TOKEN_FILE=machine().token_file)
    ids, address, new = living_ids(), setup.cluster.address, bytes(20_000)
    kv_put("key", b"old")
    detached("b", name="earlier")

    begin()
    with ThreadPoolExecutor() as threads, ExitStack() as cleanup:
        cleanup.callback(end)
        writes = [threads.submit(kv_put, "key", new)]
        wait_until(lambda: "Cannot write the journal" in printed.err and remedy in printed.err)
        writes.append(threads.submit(detached, "b", name="later"))
        writes.append(threads.submit(placement_group, [{"CPU": 1}], name="group"))
        job = machine().begin("job", "submit", "--no-wait", "--job-id=job", "true")
        joiner = laptop.begin("start", "--address", address, *SMALL)

        assert (kv_get("key"), step("earlier")) == (b"old", 2)
        assert get([call(place, lambda: 1) for place in ("head", "b")]) == [1, 1]
        # A program that begins and ends meanwhile is told, and what it held comes free.
        program = machine().python("-c", HOLDS_B, setup.head.get_session_dir_path())
        wait_until(lambda: "b" not in raylite.available_resources())
        wait_until(lambda: remedy in program.stderr)
        os.kill(program.pid, signal.SIGKILL)
        program.finish(-signal.SIGKILL)
        wait_until(lambda: raylite.available_resources().get("b", 0) > 0.5)
        status = json.loads(laptop.run("status", "--json", "--address", address).stdout)
        assert any(each["is_active"] and remedy in each["message"] for each in status["problems"])
        assert not status["gaps"] and len(status["nodes"]) == 3
        assert remedy in joiner.finish(1).stderr  # By now, the nodes' timeout has passed.
        assert living_ids() == ids and not placement_group_table()
        assert raylite.util.list_named_actors() == ["earlier"]
        assert not any(each.submission_id for each in state.list_jobs())
        assert not any(write.done() for write in writes) and not job.stdout

    wait_until(lambda: "works again" in printed.err)
    assert remedy in job.finish().stderr and job.stdout == "job\n"
    group = writes[-1].result()
    wait_until(lambda: state.get_job("job").status == "SUCCEEDED")
    setup.restart_head()
    assert (kv_get("key"), step("later")) == (new, 2)
    assert get_placement_group("group").id == group.id
    kill("earlier", "later")
    remove_group(group)


def test_a_job_stops_while_the_journals_disk_is_full(small_disk, cluster, printed):
    cluster.add_node(state_dir=str(small_disk))
    cluster.connect()
    with JobSubmissionClient(cluster.address) as client:
        job = client.submit_job(entrypoint="echo $$; exec sleep 600")
        wait_until(lambda: client.get_job_logs(job))
        pid = int(client.get_job_logs(job))
        fill(small_disk)
        with ThreadPoolExecutor() as threads, ExitStack() as cleanup:
            cleanup.callback((small_disk / "filler").unlink)
            threads.submit(kv_put, "key", bytes(20_000))  # More than is left of the last page.
            wait_until(lambda: "Cannot write the journal" in printed.err)
            stop = threads.submit(client.stop_job, job)
            wait_until(lambda: has_exited(pid))
            assert client.get_job_status(job) == "RUNNING" and not stop.done()
        assert stop.result()
        wait_until(lambda: client.get_job_status(job) == "STOPPED")
        assert client.get_job_info(job).driver_exit_code == -signal.SIGTERM


def test_only_a_deletion_waits_for_room_for_a_copy_of_the_journal(small_disk, cluster, machine):
    cluster.add_node(state_dir=str(small_disk))
    cluster.connect()
    kv_put("large", bytes(300 << 10))
    (small_disk / "filler").write_bytes(bytes(500 << 10))
    machine().run("job", "submit", "--job-id=job", "echo hunter2")
    deletion = machine().begin("job", "delete", "job")
    wait_until(
        lambda: re.search(r"Make room on that disk for a copy of 30\d.\d KiB", deletion.stderr)
    )
    kv_put("later", b"1")
    assert b"hunter2" in (small_disk / "journal.aof").read_bytes() and not deletion.stdout
    (small_disk / "filler").unlink()
    assert deletion.finish().stdout == "The job job is deleted.\n"
    assert b"hunter2" not in (small_disk / "journal.aof").read_bytes()


def test_a_head_that_cannot_store_its_own_registration_says_why(small_disk, cluster):
    path, padding = small_disk / "journal.aof", b""
    while not path.exists() or -path.stat().st_size % os.statvfs(small_disk).f_bsize > 100:
        padding += b"."  # Until the next write needs another page.
        with closing(open_journal(str(small_disk), None, "head", id, print, print)) as journal:
            journal.set("padding", b"key", padding)
    fill(small_disk)
    with pytest.raises(
        RaySystemError, match=r"cannot admit this node now\. Cannot write the journal"
    ):
        cluster.add_node(state_dir=str(small_disk))


def test_a_head_can_be_stopped_during_an_outage(redis, machine):
    here = machine()
    head = here.start_head("--redis", redis.url)
    here.join(head.address)
    redis.kill()
    wait_until(lambda: "Cannot write the journal" in here.run("status").stdout)
    stop = here.run("stop")
    assert stop.stdout.count("Stopped the node") == 2 and not stop.stderr


def test_a_head_that_was_replaced_while_paused_stops(redis, machine):
    flags = f"--port={steady_port()}", "--redis", redis.url
    first = machine().start_head(*flags)
    other = machine("other", RAYLITE_TOKEN_FILE=machine().token_file)
    flags += ("--node-ip-address=127.0.0.2",)
    assert "is running" in other.run("start", "--head", *SMALL, *flags, code=1).stderr
    raylite.init(str(first.session))
    kv_put("first", b"1")
    raylite.shutdown()

    os.kill(first.pid, signal.SIGSTOP)
    second = other.start_head(*flags)
    raylite.init(str(second.session))
    kv_put("second", b"2")
    os.kill(first.pid, signal.SIGCONT)
    wait_until(lambda: has_exited(first.pid))
    assert "Stopping, because another head has taken over its journal" in first.log

    raylite.shutdown()
    other.run("stop")
    raylite.init(str(other.start_head(*flags).session))
    assert (kv_get("first"), kv_get("second")) == (b"1", b"2")


@pytest.mark.parametrize(
    ("answer", "is_a_head"),
    [
        (handshake._PREAMBLE.pack(handshake._MAGIC, 1, False, b""), True),
        (
            handshake._PREAMBLE.pack(handshake._MAGIC, handshake.PROTOCOL_VERSION, False, b"")
            + handshake._VERSION.pack(b"9.9"),
            True,
        ),
        (b"-ERR\r\n", False),
        (b"", False),
    ],
    ids=["another protocol", "another version", "another program", "nothing"],
)
def test_any_head_that_answers_keeps_its_redis(redis, machine, answer, is_a_head):
    port = steady_port()
    machine().start_head(f"--port={port}", "--redis", redis.url)
    machine().run("stop")  # Its row stays that of a living head, until the next one starts.
    flags = f"--port={port}", "--redis", redis.url, "--node-ip-address=127.0.0.2"
    with socket.create_server(("127.0.0.1", port)) as server:
        server.settimeout(30)
        second = machine("other").begin("start", "--head", *SMALL, *flags)
        with server.accept()[0] as sock:
            sock.recv(handshake._PREAMBLE.size, socket.MSG_WAITALL)
            sock.sendall(answer)
            if is_a_head:
                sock.recv(99)
    assert (f"{port} is running" in second.finish(int(is_a_head)).stderr) == is_a_head


def test_a_head_will_not_start_without_its_redis(redis, cluster):
    redis.kill()
    with pytest.raises(RaySystemError, match=f"Redis at 127.0.0.1:{redis.port}"):
        cluster.add_node(redis=redis.url)


@pytest.mark.parametrize("has_same_token", [True, False])
def test_a_redis_database_serves_one_head_at_a_time(network, cluster, tmp_path, has_same_token):
    first, second = network.add_machine(), network.add_machine()
    with first.entered():
        redis = Redis(tmp_path, ip=first.ip)
    with redis:
        options = {"redis": redis.url, "port": 7000, "node_ip_address": None}
        token_file = None if has_same_token else str(tmp_path / "token")
        with first.entered():
            head = cluster.add_node(**options)
        cluster.connect()
        kv_put("kept", b"1")
        with second.entered(), pytest.raises(RaySystemError, match=f"{first.ip}:7000 is running"):
            Cluster().add_node(token_file=token_file, **options)

        raylite.shutdown()
        cluster.remove_node(head, allow_graceful=False)
        with second.entered():
            cluster.add_node(**options)
        cluster.connect()
        assert kv_get("kept") == b"1"


def test_a_head_opens_format_1(cluster, tmp_path):
    """make_journal.py, beside the fixture, shows what is in it."""
    shutil.copy(FIXTURE, tmp_path / "journal.aof")
    head = cluster.add_node(state_dir=str(tmp_path), resources={"head": 1})
    cluster.connect(namespace="tests")
    assert (kv_get("plain"), kv_get("key", namespace="space"), kv_get("gone")) == (b"1", b"2", None)
    assert [(node["NodeName"], node["DeathReasonMessage"]) for node in raylite.nodes()][:2] == [
        ("old head", "it was the head, and the head was restarted"),
        ("old node", "it was stopped, because it got SIGTERM"),
    ]
    assert [node["DeathReason"] for node in raylite.nodes()] == [2, 1, 0]
    assert (step("restarts"), step("in group")) == (11, 21)
    group = get_placement_group("detached")
    assert node_id_in(group, 0) == head.node_id
    for name in ("has restarted", "ordinary"):
        with pytest.raises(ValueError, match=name):
            raylite.get_actor(name)
    states = {row["name"]: row["state"] for row in placement_group_table().values()}
    assert states == {"detached": "CREATED", "of the job": "REMOVED"}
    kill("restarts", "in group")
    remove_group(group)


def test_an_actor_ends_if_only_the_removal_of_its_group_was_stored(cluster, tmp_path):
    shutil.copy(FIXTURE, tmp_path / "journal.aof")
    with closing(open_journal(str(tmp_path), None, "head", id, print, print)) as journal:
        for group_id in journal.tables["groups"]:
            journal.delete("groups", group_id)
    cluster.add_node(state_dir=str(tmp_path), resources={"head": 1})
    cluster.connect(namespace="tests")
    wait_until(lambda: raylite.util.list_named_actors() == ["restarts"])
    kill("restarts")
