"""Putting work on particular nodes of a `Cluster`."""

import raylite as ray
from api.support import call
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support.leaks import daemon_counts
from support.waiting import wait_until

LARGE = 1 << 18  # The length of an array that crosses between nodes on a bulk connection.


def here():
    return ray.get_runtime_context().get_node_id()


def on(node, remote=call, soft=False, **options):
    strategy = NodeAffinitySchedulingStrategy(node.node_id, soft=soft)
    return remote.options(scheduling_strategy=strategy, **options)


def counts_on(node):
    return ray.get(on(node, num_cpus=0).remote(daemon_counts))


def start_nodes(cluster, *nodes, head_cpus=0, **init_options):
    """Start a head, attach to it, and add a node for each dict of options."""
    cluster.add_node(num_cpus=head_cpus)
    ray.init(cluster.address, **init_options)
    return [cluster.add_node(**options) for options in nodes]


def kill_node(cluster, node):
    node_id = node.node_id
    cluster.remove_node(node, allow_graceful=False)
    wait_until(lambda: not any(n["Alive"] for n in ray.nodes() if n["NodeID"] == node_id))
