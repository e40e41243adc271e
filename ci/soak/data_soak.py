"""Datasets under a memory cap, and under random kills of workers and nodes."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

import numpy as np
import psutil
import pyarrow.parquet as pq

import raylite as ray
from raylite.cluster_utils import Cluster
from support import data_bounds
from support.cgroups import child_cgroup

STORE_MB, ROWS = 192, 1_000_000


def bounds():
    for nodes, cap_mb, times in ((1, 1024, "3 10 30"), (3, 1536, "3 10")):
        print(f"With a store of {STORE_MB} MiB, under a cap of {cap_mb} MiB:", flush=True)
        options = f"--store-mb {STORE_MB} --nodes {nodes} --times {times}".split()
        with child_cgroup("memory", cap_mb << 20) as group:
            command = [sys.executable, data_bounds.__file__, *options]
            subprocess.run(command, preexec_fn=group.enter, check=True)


class Widen:
    def __call__(self, batch):
        return data_bounds.widen(batch)


def ids(rows):
    return np.concatenate([batch["id"].copy() for batch in rows.iter_batches(batch_size=None)])


def written(rows):
    with tempfile.TemporaryDirectory() as folder:
        rows.write_parquet(folder)
        names = sorted(os.listdir(folder))
        assert all(name.endswith(".parquet") for name in names), names
        return np.concatenate([pq.read_table(f"{folder}/{name}")["id"] for name in names])


PIPELINES = {
    "map": ids,
    "write": written,
    "sort": lambda rows: written(rows.sort("key").sort("id")),
    "shuffle": lambda rows: np.sort(ids(rows.random_shuffle())),
    "group-by": lambda rows: ids(rows.union(rows).groupby("id").count().filter(expr=is_twice())),
    "join": lambda rows: np.sort(ids(rows.join(ray.data.range(ROWS)))),
}


def is_twice():
    return ray.data.expressions.col("count()") == 2


def kill_at_random(cluster, nodes, rng, is_over, counts):
    while not is_over.wait(rng.uniform(0.3, 1.5)):
        node = rng.choice(nodes)
        if rng.random() < 0.3:
            cluster.remove_node(node, allow_graceful=False)
            nodes[nodes.index(node)] = cluster.add_node(num_cpus=1, object_store_memory=64 << 20)
            counts["nodes"] += 1
            continue
        with suppress(psutil.Error, IndexError):
            processes = psutil.Process(node.pid).children(recursive=True)
            workers = [each for each in processes if "fork-server" not in each.cmdline()[0]]
            rng.choice([w for w in workers if "proxy" not in w.cmdline()[0]]).send_signal(
                signal.SIGKILL
            )
            counts["workers"] += 1


def kills(rounds=36):
    rng, counts, is_over = random.Random(0), {"nodes": 0, "workers": 0}, threading.Event()
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "object_store_memory": 64 << 20})
    nodes = [cluster.add_node(num_cpus=1, object_store_memory=64 << 20) for _ in range(3)]
    killer = threading.Thread(target=kill_at_random, args=(cluster, nodes, rng, is_over, counts))
    cluster.connect()
    killer.start()
    try:
        for number in range(rounds):
            name = list(PIPELINES)[number // 2 % len(PIPELINES)]
            widen = Widen if number % 2 else data_bounds.widen
            rows = ray.data.range(ROWS).map_batches(widen, batch_size=8192)
            assert np.array_equal(PIPELINES[name](rows), np.arange(ROWS)), name
            print(f"{name} on {'actors' if number % 2 else 'tasks'} is right; killed {counts}")
    finally:
        is_over.set()
        killer.join()
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("check", choices=["bounds", "kills"])
    {"bounds": bounds, "kills": kills}[parser.parse_args().check]()
