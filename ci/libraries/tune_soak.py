"""Runs many trials of examples/tune_parameter_servers.py. Fails on an error, or if memory grows."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle
import psutil

from raylite import tune
from raylite.cluster_utils import Cluster

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
import tune_parameter_servers as example

SAMPLES = 20
ALLOWED_GROWTH_MIB = 16  # For each process, after the first quarter of the run.


class Gauge(tune.Callback):
    """Samples the private memory and the descriptors of the driver and of each node's daemon."""

    def __init__(self, pids, trials):
        self.pids, self.every = pids, max(trials // SAMPLES, 1)
        self.ended, self.samples, self.started = 0, [], time.monotonic()

    def on_trial_complete(self, **info):
        self.ended += 1
        if self.ended % self.every == 0:
            processes = [psutil.Process(pid) for pid in self.pids]
            memories = [process.memory_info() for process in processes]
            self.samples.append([(each.rss - each.shared) / 2**20 for each in memories])
            print(
                f"{self.ended:5} trials, {time.monotonic() - self.started:5.0f} s. MiB:",
                *(f"{mib:5.1f}" for mib in self.samples[-1]),
                " Descriptors:",
                *(process.num_fds() for process in processes),
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    cloudpickle.register_pickle_by_value(example)  # As if the example were __main__.
    cluster = Cluster()
    example.add_nodes(cluster)
    gauge = Gauge([psutil.Process().pid, *(node.pid for node in cluster.list_all_nodes())], trials)
    print("The columns are the driver, the head and the other nodes.")
    with tempfile.TemporaryDirectory() as folder:
        results = example.search(trials, storage_path=folder, callbacks=[gauge], verbose=0)
    steps = sum(result.metrics.get("training_iteration", 0) for result in results)
    array_bytes = steps * (example.WORKERS + 1) * example.SIZE**2 * 8
    turnovers = array_bytes / (example.NODES * example.STORE_BYTES)
    print(f"{results.num_terminated} trials ended, {results.num_errors} failed, in {steps} steps.")
    print(f"Their arrays would fill the stores {turnovers:.0f} times.")
    if results.num_terminated != trials:
        sys.exit(f"Not every trial ended. The first error:\n{results.errors[:1]}")
    baseline = gauge.samples[len(gauge.samples) // 4]
    growth = max(last - first for first, last in zip(baseline, gauge.samples[-1], strict=True))
    print(f"After the first quarter, no process grew by more than {growth:.1f} MiB.")
    if growth > ALLOWED_GROWTH_MIB:
        sys.exit(f"That is over the {ALLOWED_GROWTH_MIB} MiB allowed.")


if __name__ == "__main__":
    main()
