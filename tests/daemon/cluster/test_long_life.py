"""A node that lasts keeps nothing for the jobs, nodes and disk work that are over."""

from pathlib import Path

import numpy as np

import raylite as ray
from api.support import Counter
from raylite._base.memory import private_bytes
from support import nodes, wait_until
from support.placing import LARGE, here, kill_node, on, start_nodes

MIB = 1 << 20


def count(node, name):
    return nodes.counts(node.get_session_dir_path())[name]


def test_ended_jobs_are_forgotten(cluster):
    head = cluster.add_node()
    for _ in range(10):
        ray.init(cluster.address)
        ray.shutdown()
    wait_until(lambda: count(head, "known_jobs") == 1)  # The asker's own.


def test_a_node_that_never_heard_of_a_job_learns_that_it_has_ended(cluster):
    cluster.add_node()
    ray.init(cluster.address, namespace="kept")
    ray.get(Counter.options(name="survivor", lifetime="detached").remote().add.remote())
    ray.shutdown()
    ray.init(cluster.address, namespace="kept")
    node = cluster.add_node(resources={"late": 1})
    actor = ray.get_actor("survivor")

    def run_there():
        return ray.get(ray.remote(here).options(resources={"late": 1}).remote())

    assert ray.get(actor.call.remote(run_there)) == node.node_id
    wait_until(lambda: count(node, "workers") == 0)  # A running job would keep its idle worker.
    ray.kill(actor)


def test_routes_to_dead_nodes_are_forgotten(cluster):
    start_nodes(cluster)
    total = ray.remote(lambda array: array.sum())
    for _ in range(3):
        node = cluster.add_node()
        assert ray.get(total.remote(on(node).remote(np.ones, LARGE))) == LARGE
        assert count(cluster.head_node, "routes") > 0
        kill_node(cluster, node)
        assert count(cluster.head_node, "routes") == 0


def test_spilling_leaves_no_buffers_in_the_daemon(cluster):
    head = cluster.add_node(object_store_memory=12 * MIB)
    ray.init(cluster.address)
    before = private_bytes(head.pid)
    refs = [ray.put(np.full(5 * MIB, index, np.uint8)) for index in range(10)]
    assert [ray.get(ref)[-1] for ref in refs] == list(range(10))
    assert count(head, "disk_bytes") > 0
    wait_until(lambda: private_bytes(head.pid) - before < 3 * MIB)


def test_an_ended_workers_rings_are_unmapped_without_a_collection(cluster):
    head = cluster.add_node(num_cpus=1)
    maps = Path(f"/proc/{head.pid}/maps")
    ray.init(cluster.address)
    for _ in range(3):
        ray.get(ray.remote(max_calls=1)(here).remote())
        # The driver has one channel, and so has the worker that is kept ready.
        wait_until(lambda: maps.read_text().count("raylite-channel") <= 2)
