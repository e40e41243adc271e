"""Measures the CPU that all of raylite's processes use when they have nothing to do."""

import argparse
import time
from pathlib import Path

import psutil

import raylite as ray
from raylite.cluster_utils import Cluster

SETTLING_S = 3


@ray.remote
class Resident:
    def ping(self):
        return ray.get(ray.remote(lambda: True).remote())


def cpu_seconds(processes):
    """From the scheduler's count of nanoseconds, since whole ticks would be too coarse."""
    files = [
        file for each in processes for file in Path(f"/proc/{each.pid}/task").glob("*/schedstat")
    ]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def report(title, node_count, seconds):
    residents = [Resident.remote() for _ in range(4 * node_count)]
    assert all(ray.get([each.ping.remote() for each in residents]))
    time.sleep(SETTLING_S)
    others = psutil.Process().children(recursive=True)
    others_s, own_s = cpu_seconds(others), time.process_time()
    time.sleep(seconds)
    used_s = time.process_time() - own_s + cpu_seconds(others) - others_s
    print(f"| {title} | {len(others) + 1} | {used_s / seconds:.2%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--nodes", type=int, nargs="+", default=[3, 30])
    options = parser.parse_args()

    print("| Idle | Processes | Share of one core |\n|---|--:|--:|")
    ray.init("local", num_cpus=2, include_dashboard=False)
    report("A local session", 1, options.seconds)
    ray.shutdown()
    for count in options.nodes:
        cluster = Cluster()
        for _ in range(count):
            cluster.add_node()
        cluster.connect()
        report(f"{count} nodes, all together", count, options.seconds)
        cluster.shutdown()


if __name__ == "__main__":
    main()
