"""The cases of scale.py, and the process that runs one of them at one size.

A case takes its size, and checks every result. It is timed until the node has freed all it made.
"""

import fcntl
import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager

import psutil
from workloads import check

import raylite as ray
from raylite._client import runtime, state_queries
from raylite._protocol import queries
from raylite.cluster_utils import Cluster

CPUS = 2


def successor(number):
    return number + 1


remote_successor = ray.remote(successor)


@ray.remote
class Counter:
    count = 0

    def step(self):
        self.count += 1
        return self.count


@ray.remote
def await_unlocking(path):
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_SH)


@ray.remote
def total(*numbers):
    return sum(numbers)


@ray.remote
def total_of_refs(refs):
    return sum(ray.get(refs))


@ray.remote
def count_to(count):
    return range(count)


@ray.remote
def node_and_last(data):
    return ray.get_runtime_context().get_node_id(), data[-1]


def object_count():
    (stats,) = state_queries.ask(runtime.current, queries.GetStats()).values.values()
    return stats["object_count"]


def resident_bytes():
    pids = os.getpid(), runtime.current.node["pid"]
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)


@contextmanager
def all_cpus_taken():
    with tempfile.NamedTemporaryFile() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        takers = [await_unlocking.remote(file.name) for _ in range(CPUS)]
        yield
        fcntl.flock(file, fcntl.LOCK_UN)
        ray.get(takers)


def queued_tasks(size):
    before = resident_bytes()
    with all_cpus_taken():
        refs = [remote_successor.remote(number) for number in range(size)]
        object_count()  # The daemon has read them all when it answers.
        grown = resident_bytes() - before
    check(ray.get(refs), list(range(1, size + 1)))
    return grown


def chain_of_tasks(size):
    with all_cpus_taken():
        ref = 0
        for _ in range(size):
            ref = remote_successor.remote(ref)
    check(ray.get(ref), size)


def chain_of_objects(size):
    ref = ray.put(None)
    for depth in range(size):
        ref = ray.put((depth, ref))
    check(ray.get(ray.get(ref)[1])[0], size - 2)


def one_get(size):
    refs = [remote_successor.remote(number) for number in range(size)]
    check(ray.get(refs), list(range(1, size + 1)))


def one_wait(size):
    refs = [remote_successor.remote(number) for number in range(size)]
    check(ray.wait(refs, num_returns=size), (refs, []))


def one_object(size):
    holder = ray.put([ray.put(number) for number in range(size)])
    check(ray.get(total_of_refs.remote(holder)), sum(range(size)))


def arguments(size):
    refs = [ray.put(number) for number in range(size)]
    check(ray.get(total.remote(*refs)), sum(range(size)))


def returns(size):
    check(ray.get(count_to.options(num_returns=size).remote(size)), list(range(size)))


def kinds_of_task(size, options_of):
    function = ray.remote(successor)  # Its cache of options goes with it.
    with all_cpus_taken():
        kinds = [function.options(**options_of(rank)) for rank in range(size)]
        refs = [kind.remote(0) for kind in kinds for _ in range(20)]
    check(ray.get(refs), [1] * len(refs))


def priorities(size):
    kinds_of_task(size, lambda rank: {"priority": -rank})


def needs(size):
    kinds_of_task(size, lambda rank: {"memory": 1_000_000 + rank})


def live_actors(size):
    actors = [Counter.remote() for _ in range(size)]
    for count in range(1, 11):
        check(ray.get([actor.step.remote() for actor in actors]), [count] * size)


def nodes(size):
    """Each node joins, and reads one stored object. Then all of them run tasks."""
    cluster = Cluster(initialize_head=True, head_node_args={"resources": {"node0": 1}})
    try:
        for index in range(1, size):
            cluster.add_node(resources={f"node{index}": 1})
        cluster.connect()
        data = ray.put(bytes(1_000_000) + b"!")
        readers = [node_and_last.options(resources={f"node{index}": 1}) for index in range(size)]
        answers = ray.get([reader.remote(data) for reader in readers])
        check(set(answers), {(node.node_id, ord("!")) for node in cluster.list_all_nodes()})
        one_get(5000 * size)
    finally:
        cluster.shutdown()


CASES = {
    "Queued tasks": (queued_tasks, 2_000_000),
    "Tasks in a chain": (chain_of_tasks, 1_000_000),
    "Objects, each inside the next": (chain_of_objects, 1_000_000),
    "Refs in one `get`": (one_get, 100_000),
    "Refs in one `wait`": (one_wait, 100_000),
    "Refs in one object": (one_object, 100_000),
    "Arguments of one task": (arguments, 10_000),
    "Results of one task": (returns, 3_000),
    "Priorities, with 20 tasks each": (priorities, 1_000),
    "Amounts of `memory`, with 20 tasks each": (needs, 1_000),
    "Live actors": (live_actors, 1_000),
    "Nodes": (nodes, 30),
}


def in_session(case, size):
    ray.init("local", num_cpus=CPUS, include_dashboard=False)
    case(2 * CPUS)  # Starts the workers, and sends them the code.
    # A few records are those of definitions, which stay.
    ceiling = object_count() + 2
    started = time.perf_counter()
    grown_bytes = case(size)
    while object_count() > ceiling:
        time.sleep(0.001)
    return time.perf_counter() - started, grown_bytes


def main(title, size):
    case = CASES[title][0]
    if case is nodes:
        started = time.perf_counter()
        nodes(size)
        print(json.dumps([time.perf_counter() - started, None]))
    else:
        print(json.dumps(in_session(case, size)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
