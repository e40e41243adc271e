"""Nodes that died long ago and groups that were removed long ago are no longer remembered."""

import os
import signal

import numpy as np
import pytest

import raylite as ray
from api.support import call
from raylite._base.addresses import parse_address
from raylite._base.sessions import Session
from raylite._client import connecting
from raylite._client.runtime import require_runtime
from raylite._protocol import handshake, requests
from raylite._protocol.greetings import Hello, OpenLink, OpenMemberLink
from raylite.util import placement_group, remove_placement_group
from raylite.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import PATIENCE_S, nodes, wait_until
from support.placing import LARGE, counts_on, kill_node, on, start_nodes
from support.residents import living_ids

REMEMBER_ONE = """
import sys
if "raylite._daemon.main" in " ".join(sys.orig_argv):
    from raylite._daemon.member import recent_deaths
    recent_deaths._REMEMBERED_NODES = 1
"""


@pytest.fixture
def forgetful(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(REMEMBER_ONE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def dead_ids():
    return [node["NodeID"] for node in ray.nodes() if not node["Alive"]]


def lose_a_node(cluster):
    node = cluster.add_node()
    node_id = node.node_id
    kill_node(cluster, node)
    return node_id


def count(node, name):
    return nodes.counts(node.get_session_dir_path())[name]


def test_a_drained_nodes_objects_outlive_the_memory_of_its_death(forgetful, cluster):
    leaver, bystander = start_nodes(cluster, {}, {})
    refs = ray.get(on(leaver).remote(lambda: [ray.put(7), ray.put(np.ones(LARGE))]))
    assert require_runtime().client.request(requests.DrainNode(leaver.node_id, False)) is None
    for _ in range(2):
        lose_a_node(cluster)
    wait_until(lambda: len(dead_ids()) == 2)
    newcomer = cluster.add_node()
    assert counts_on(newcomer)["known_nodes"] == 4  # The head, two others and the latest to die.

    for node in (newcomer, bystander):
        read = on(node).remote(lambda refs: [np.sum(each) for each in ray.get(refs)], refs)
        assert ray.get(read, timeout=PATIENCE_S) == [7, LARGE]
    del refs, read
    for node in (cluster.head_node, bystander, newcomer):
        wait_until(lambda node=node: count(node, "known_nodes") == 4)


def test_a_ref_whose_owner_died_long_ago_is_an_error_and_no_news(forgetful, cluster):
    (owner,) = start_nodes(cluster, {})
    refs = ray.get(on(owner).remote(lambda: [ray.put(np.ones(LARGE))]))
    kill_node(cluster, owner)
    last = lose_a_node(cluster)
    wait_until(lambda: dead_ids() == [last])
    with pytest.raises(ray.exceptions.OwnerDiedError, match="its daemon was killed"):
        ray.get(refs[0])
    newcomer = cluster.add_node()
    with pytest.raises(ray.exceptions.ObjectLostError):
        ray.get(on(newcomer).remote(ray.get, refs), timeout=PATIENCE_S)
    assert "is dead" not in nodes.log_of(newcomer)


def test_a_node_that_returns_after_its_death_was_dropped_joins_anew(forgetful, cluster):
    cluster.add_node(node_timeout=3)
    ray.init(cluster.address)
    sleeper = cluster.add_node()
    old_id = sleeper.node_id
    os.kill(sleeper.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: old_id not in living_ids())
        last = lose_a_node(cluster)
        wait_until(lambda: dead_ids() == [last])
    finally:
        os.kill(sleeper.pid, signal.SIGCONT)
    wait_until(lambda: len(living_ids()) == 2)
    assert old_id not in living_ids()


def test_unknown_members_are_refused_and_a_failed_join_leaves_nothing(cluster, monkeypatch):
    monkeypatch.setenv("RAYLITE_TOKEN", token := "a token for this test alone")
    start_nodes(cluster, {})
    credentials = handshake.Credentials(token.encode(), True)
    for node in ray.nodes():
        session = next(n for n in cluster.list_all_nodes() if n.node_id == node["NodeID"])
        with connecting.observe(Session(session.get_session_dir_path())) as runtime:
            hello = Hello(99, runtime.node["key"], "", OpenMemberLink().wire)
        address = node["NodeManagerAddress"], node["NodeManagerPort"]
        with pytest.raises(handshake.HandshakeError) as caught:
            handshake.dial(address, credentials, hello, PATIENCE_S)
        assert caught.value.refusal.code == "fenced"

    hello = Hello(99, 0, "", OpenLink().wire)
    with handshake.dial(parse_address(cluster.address), credentials, hello, PATIENCE_S)[0]:
        wait_until(lambda: count(cluster.head_node, "channels") == 2)
    wait_until(lambda: count(cluster.head_node, "channels") == 1)


def test_work_for_a_group_that_was_removed_long_ago_fails(cluster):
    start_nodes(cluster, head_cpus=1)
    first = placement_group([{"CPU": 1}])
    remove_placement_group(first)
    for _ in range(1000):
        remove_placement_group(placement_group([{"nowhere": 1}]))
    in_first = call.options(scheduling_strategy=PlacementGroupSchedulingStrategy(first))

    def submit():
        with pytest.raises(ray.exceptions.TaskPlacementGroupRemoved, match="was removed"):
            ray.get(in_first.remote(int), timeout=PATIENCE_S)

    submit()
    ray.get(on(cluster.add_node()).remote(submit))
