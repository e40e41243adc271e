"""Each way to name a cluster in `init`, on a machine with a node of it and on one with none."""

import os
import shutil
import signal

import numpy as np
import psutil
import pytest

import raylite as ray
from api.support import Counter, call, echo
from raylite._protocol import requests
from support import PATIENCE_S, has_exited, wait_until


def here():
    return ray.get_runtime_context().get_node_id()


@pytest.fixture
def remote_head(machine, monkeypatch):
    """The head is on another machine, and this one has only its token."""
    there = machine("head")
    head = there.start_head()
    monkeypatch.setenv("RAYLITE_TOKEN_FILE", str(there.token_file))
    return head


@pytest.mark.parametrize("has_node", [True, False], ids=["beside-a-node", "laptop"])
def test_every_form_reaches_the_cluster(machine, remote_head, monkeypatch, has_node):
    address = remote_head.address
    node = machine().join(address) if has_node else None
    forms = [
        ({"address": address}, {}),
        ({"address": f"ray://{address}"}, {}),
        ({"address": address.replace("127.0.0.1", "localhost")}, {}),
        ({"redis_address": address}, {}),
        ({}, {"RAY_ADDRESS": address}),
        ({}, {"RAYLITE_ADDRESS": address, "RAY_ADDRESS": "local"}),
        ({"address": "auto"}, {"RAY_ADDRESS": address}),
        ({"address": address}, {"RAYLITE_ADDRESS": "local"}),
    ]
    if node:
        forms += [({}, {}), ({"address": "auto"}, {}), ({"address": str(node.session)}, {})]
    for options, variables in forms:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            with ray.init(**options) as context:
                ids = [row["NodeID"] for row in ray.nodes()]
                assert ray.nodes()[0]["NodeManagerPort"] == int(address.split(":")[1])
                assert len(ids) == 1 + has_node and (context["node_id"] in ids) == has_node
                assert ray.get(call.remote(here)) in ids


def test_an_address_chooses_between_the_clusters_of_one_machine(machine, monkeypatch):
    first = machine().start_head("--node-name=first")
    port = first.address.split(":")[1]
    flags = f"--port={port}", "--node-ip-address=127.0.0.2", "--state-dir=state"
    second = machine().start_head("--node-name=second", *flags)

    def name(*address):
        with ray.init(*address):
            return ray.nodes()[0]["NodeName"]

    assert [name(first.address), name(second.address), name()] == ["first", "second", "second"]
    monkeypatch.setenv("RAYLITE_ADDRESS", first.address)
    assert name("auto") == "first"
    with ray.init("local", num_cpus=0, _node_name="new"):
        assert [row["NodeName"] for row in ray.nodes()] == ["new"]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"address": "127.0.0.1"}, ValueError, "HOST:PORT"),
        ({"address": "redis://127.0.0.1:1"}, ValueError, "HOST:PORT"),
        ({"address": 6379}, TypeError, "must be a string"),
        ({"address": "auto", "redis_address": "127.0.0.1:1"}, ValueError, "only address"),
        ({"address": "127.0.0.1:1", "num_cpus": 2}, ValueError, "existing cluster"),
        ({"address": "127.0.0.1:1"}, ConnectionError, "Found no cluster token"),
    ],
)
def test_a_bad_address_is_refused_before_anything_starts(folder, options, error, text):
    with pytest.raises(error, match=text):
        ray.init(**options)
    assert not ray.is_initialized() and not list(folder.rglob("session_*"))


def test_a_laptop_runs_nothing_and_opens_no_port(remote_head, check_empty, printed):
    before = set(psutil.Process().children())
    ray.init(f"ray://{remote_head.address}")
    array = np.arange(1 << 19)
    assert (ray.get(echo.remote(ray.put(array))) == array).all()
    assert ray.get(Counter.options(num_cpus=0).remote(4).add.remote()) == 5
    ray.get(call.options(num_cpus=0).remote(print, "from afar"))
    wait_until(lambda: "ip=127.0.0.1) from afar" in printed.out)

    (daemon,) = set(psutil.Process().children()) - before
    assert daemon.children() == []
    assert {link.status for link in daemon.net_connections("inet")} == {psutil.CONN_ESTABLISHED}
    assert ray.cluster_resources()["CPU"] == 1 and len(ray.nodes()) == 1
    check_empty()
    ray.shutdown()
    assert has_exited(daemon.pid)


@pytest.mark.parametrize("is_killed", [False, True], ids=["exits", "killed"])
def test_a_laptops_job_ends_with_it_and_what_it_handed_over_stays(
    remote_head, start_script, is_killed
):
    script = start_script(
        """
        import os, sys
        from api.support import Counter

        ray.init(sys.argv[1], namespace="shared")

        @ray.remote
        class Keeper:
            def __init__(self, things):
                self.things = things

            def get(self):
                return ray.get(self.things)

        things = [ray.put(bytes(1 << 21))]
        keeper = Keeper.options(name="keeper", lifetime="detached").remote(things)
        mortal = Counter.options(num_cpus=1).remote()
        ray.get(keeper.get.remote())
        print("pid", ray.get(mortal.call.remote(os.getpid)))
        input()
        """,
        remote_head.address,
    )
    pid = int(script.wait_for("pid"))
    (daemon,) = psutil.Process(script.pid).children()
    if is_killed:
        script.close()
    else:
        script.resume()
        assert script.finish().stderr == ""
    wait_until(lambda: has_exited(pid) and has_exited(daemon.pid))
    ray.init(remote_head.address, namespace="shared")
    assert ray.get(ray.get_actor("keeper").get.remote(), timeout=PATIENCE_S) == [bytes(1 << 21)]


def test_a_module_that_only_the_laptop_has_is_named_or_can_be_sent(
    remote_head, tmp_path, monkeypatch
):
    project = tmp_path / "project"
    project.mkdir()
    (project / "only_here.py").write_text("def answer():\n    return 42\n")
    monkeypatch.syspath_prepend(project)
    monkeypatch.chdir(project)
    import only_here

    with ray.init(remote_head.address, runtime_env={"py_modules": [only_here.__file__]}):
        assert ray.get(call.remote(only_here.answer)) == 42
    ray.init(remote_head.address)
    os.chdir("/")
    shutil.rmtree(project)
    assert ray.get(echo.remote(1)) == 1
    with pytest.raises(ray.exceptions.RayError, match="No module named 'only_here'"):
        ray.get(call.remote(only_here.answer))


def test_the_client_table_lists_nodes_and_their_deaths_but_no_laptop(machine, remote_head):
    node = machine("far").join(remote_head.address, '--resources={"disk": 2}')
    ray.init(redis_address=remote_head.address)
    head, far = ray.global_state.client_table()
    assert [head["ClientID"], far["ClientID"]] == [row["NodeID"] for row in ray.nodes()]
    assert f"{head['NodeManagerAddress']}:{head['NodeManagerPort']}" == remote_head.address
    assert far["IsInsertion"] and far["Resources"].items() >= {"GPU": 0, "disk": 2}.items()
    assert ray.global_state.cluster_resources()["CPU"] == 2
    os.kill(node.pid, signal.SIGKILL)
    wait_until(lambda: not ray.global_state.client_table()[1]["IsInsertion"])
    assert ray.global_state.client_table()[0]["IsInsertion"]


def test_the_head_forgets_a_laptop_that_left_nothing(remote_head):
    def rows_at_next_visit():
        ray.init(f"ray://{remote_head.address}")
        try:
            return ray._client.runtime.current.client.request(requests.CountRecords())[
                "known_nodes"
            ]
        finally:
            ray.shutdown()

    for _ in range(3):
        wait_until(lambda: rows_at_next_visit() == 2)
