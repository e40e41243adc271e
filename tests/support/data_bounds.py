"""Sends many times the store through a map, a sort and a group-by, checks them, and times them."""

import argparse
import time

import numpy as np

import raylite as ray
from raylite.cluster_utils import Cluster

ROW_BYTES = 128
PRIME = 2_147_483_647


def widen(batch):
    ids = batch["id"]
    return {"id": ids, "key": ids * 48_271 % PRIME, "padding": np.ones((len(ids), 14))}


def check_map(rows, count):
    seen = 0
    for batch in rows.iter_batches(batch_size=None):
        assert np.array_equal(batch["id"], np.arange(seen, seen := seen + len(batch["id"])))
    assert seen == count


def check_sort(rows, count):
    seen, last = 0, -1
    for batch in rows.sort("key").iter_batches(batch_size=None):
        assert np.all(np.diff(batch["key"], prepend=last) > 0)
        seen, last = seen + len(batch["key"]), batch["key"][-1]
    assert seen == count


def check_group_by(rows, count):
    """Every key is distinct, so that nothing shrinks before the exchange."""
    names = [f"x{n}" for n in range(14)]
    flat = rows.map_batches(
        lambda b: {"key": b["key"], **dict(zip(names, b["padding"].T, strict=True))}
    )
    assert flat.groupby("key").sum(names).sum("sum(x13)") == count


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--store-mb", type=int, default=200, help="of all the nodes together")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--times", type=float, nargs="+", default=[10], help="the store's size")
    options = parser.parse_args()
    cluster, cpus = Cluster(), 2 if options.nodes == 1 else 1
    for _ in range(options.nodes):
        cluster.add_node(
            num_cpus=cpus, object_store_memory=(options.store_mb << 20) // options.nodes
        )
    try:
        cluster.connect()
        ray.data.range(100).map_batches(widen).groupby("key").count().materialize()
        for times in options.times:
            count = int(times * (options.store_mb << 20)) // ROW_BYTES
            rows = ray.data.range(count).map_batches(widen, batch_size=8192)
            for check in (check_map, check_sort, check_group_by):
                began = time.perf_counter()
                check(rows, count)
                name, seconds = check.__name__.removeprefix("check_"), time.perf_counter() - began
                print(
                    f"{options.nodes} node(s), {times:g} times the store, {name}: {seconds:.1f} s"
                )
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
