"""`cluster_utils.Cluster`: its own bookkeeping, its refusals, and that its nodes end."""

import os
import signal
import socket

import pytest

import raylite as ray
from api.support import echo
from raylite._client import discovery
from raylite._protocol import handshake
from raylite.cluster_utils import Cluster
from support import has_exited, wait_until


@pytest.mark.parametrize("choice", [{}, {"tls": False}], ids=["by default", "plain"])
def test_links_are_encrypted_unless_the_head_says_otherwise(cluster, choice):
    head = cluster.add_node(num_cpus=0, **choice)
    for node in (head, cluster.add_node(num_cpus=0)):
        port = discovery.node_record(node._session)["port"]
        with socket.create_connection(("127.0.0.1", port)) as sock:
            preamble = sock.recv(handshake._PREAMBLE.size, socket.MSG_WAITALL)
        assert handshake._PREAMBLE.unpack(preamble)[2] == (not choice)


def test_nodes_are_added_awaited_and_removed(cluster):
    assert cluster.address is None
    head = cluster.add_node(num_cpus=0, tls=True)
    gentle, abrupt = cluster.add_node(node_name="gentle"), cluster.add_node(num_cpus=2)
    cluster.wait_for_nodes()
    assert cluster.list_all_nodes() == [head, gentle, abrupt] and not ray.is_initialized()
    cluster.connect(namespace="mine")
    assert ray.get_runtime_context().namespace == "mine"
    assert [row["NodeID"] for row in ray.nodes()] == [n.node_id for n in cluster.list_all_nodes()]
    assert ray.cluster_resources()["CPU"] == 3 and ray.get(echo.remote(1)) == 1

    cluster.remove_node(gentle)
    cluster.remove_node(abrupt, allow_graceful=False)
    cluster.wait_for_nodes()
    reasons = [row["DeathReasonMessage"] for row in ray.nodes()]
    assert reasons[0] == "" and "stopped" in reasons[1] and "killed" in reasons[2]
    assert [row["DeathReason"] for row in ray.nodes()] == [0, 1, 2]
    assert cluster.remaining_processes_alive()
    cluster.shutdown()
    assert has_exited(head.pid) and cluster.address is None and not ray.is_initialized()


def test_misuse_is_refused_and_harms_no_node(cluster):
    for call in (cluster.connect, cluster.wait_for_nodes, lambda: Cluster(connect=True)):
        with pytest.raises(RuntimeError, match="head"):
            call()
    head, node = cluster.add_node(), cluster.add_node()
    cluster.connect()
    for call, error, text in [
        (lambda: cluster.add_node(num_cpu=1), RuntimeError, "num_cpus"),
        (lambda: cluster.add_node(tls=True), ValueError, "Only the head"),
        (lambda: cluster.remove_node(head), ValueError, "attached"),
        (lambda: cluster.remove_node("node"), ValueError, "not in this cluster"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert cluster.list_all_nodes() == [head, node] and cluster.remaining_processes_alive()

    os.kill(node.pid, signal.SIGKILL)
    wait_until(lambda: not ray.nodes()[1]["Alive"] and not cluster.remaining_processes_alive())
    with pytest.raises(TimeoutError, match="1 nodes are alive instead of 2"):
        cluster.wait_for_nodes(timeout=0)


@pytest.mark.parametrize("end", ["sys.exit()", "os._exit(0)"])
def test_nodes_end_with_the_program_unless_told_to_stay(machine, run_script, end):
    machine()
    script = run_script(f"""
        import os, sys
        mortal = ray.cluster_utils.Cluster(True)
        lasting = ray.cluster_utils.Cluster(True, shutdown_at_exit=False)
        print(mortal.head_node.pid, mortal.add_node().pid, lasting.address)
        {end}
    """)
    *pids, address = script.stdout.split()
    wait_until(lambda: all(has_exited(int(pid)) for pid in pids))
    ray.init(address)
    assert ray.get(echo.remote(1)) == 1
