"""Runs programs side by side while workers and nodes are killed. Fails on a wrong result, an error
with no cause, a round that does not end, or growth.

The seed fixes the programs and the plan of the kills, but not how they fall together in time.
"""

import argparse
import faulthandler
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from random import Random, randrange

import soak_programs as programs
from soak_faults import Faults
from soak_gauges import Gauges, spill_files
from soak_work import Resident

import raylite as ray
from raylite.util import state
from support import leaks, nodes

SAMPLES = 600
REPORTS = 30
LOG_LINES = 30
# The default ring of 50,000 attempts would go on filling for much of the run, and look like a leak.
TASK_HISTORY = 2000
# A run in which one of these never happened has not tested what it is meant to.
REQUIRED = "workers killed", "nodes killed", "restarts seen", "objects rebuilt"


class Lane(threading.Thread):
    """Plays one round after another, each of a program that it picks."""

    def __init__(self, name, play, choices, folder, options):
        super().__init__(name=name, daemon=True)
        self.tally = Counter()
        self.is_wanted = True
        self._work = play, choices
        self._folder, self._options = folder, options
        self._round, self._began_at, self._failure = "", time.monotonic(), None

    def run(self):
        (play, choices), self._work = self._work, None
        random = Random(f"{self._options.seed} {self.name}")
        try:
            while self.is_wanted:
                program = random.choice(choices)
                seed = f"{self._options.seed} {self.name} {self.tally['rounds']}"
                self._round, self._began_at = f"'{seed}' of {program}", time.monotonic()
                self.tally += play(program, seed, self._folder) + Counter(rounds=1)
                time.sleep(random.uniform(0, 2 * self._options.pause))
        except BaseException:
            self._failure = traceback.format_exc()

    def check(self):
        assert self._failure is None, f"The round {self._round} failed.\n{self._failure}"
        # Later than the timeout of `get`, which explains more.
        is_late = time.monotonic() - self._began_at > 1.5 * programs.PATIENCE_S
        assert not (is_late and self.is_alive()), f"The round {self._round} does not end."


def start_lanes(resident, folder, options):
    def play_there(*arguments):
        return ray.get(resident.run.remote(programs.play, *arguments))

    everything = programs.TASKS + programs.ACTORS + programs.STREAMS + programs.CANCELS
    lane = partial(Lane, folder=folder, options=options)
    lanes = [
        lane("tasks", programs.play, programs.TASKS),
        lane("actors", programs.play, programs.ACTORS),
        lane("streams", programs.play, programs.STREAMS),
        lane("cancels", programs.play, programs.CANCELS),
        lane("keeper", programs.play, [programs.Keeper()]),
        lane("resident", play_there, everything),
    ]
    for each in lanes:
        each.start()
    return lanes


def soak(faults, folder, options):
    """Return the gauges, and the count of all that has happened."""
    resident = Resident.options(label_selector={"role": "lasting"}).remote()
    pids = {"driver": os.getpid(), "resident": ray.get(resident.pid.remote())}
    faults.spared_pids.add(pids["resident"])
    gauges = Gauges({"head": faults.head, "lasting": faults.lasting}, pids)
    lanes = start_lanes(resident, folder, options)
    print("The columns are the driver, a resident actor, and the head's and the lasting daemon.")
    began_at, samples, reported = time.monotonic(), 0, 0.0
    while (progress := (time.monotonic() - began_at) / (60 * options.minutes)) < 1:
        for lane in lanes:
            lane.check()
        faults.inject()
        if progress * SAMPLES >= samples:
            samples += 1
            faults.check_deaths()
            gauges.sample(progress, faults.mortal)
            if progress >= reported + 1 / REPORTS:
                rounds = sum(lane.tally["rounds"] for lane in lanes)
                minutes = progress * options.minutes
                print(f"{minutes:4.1f} min, {rounds} rounds: {gauges.describe(reported)}")
                reported = progress
        time.sleep(0.05)
    for lane in lanes:
        lane.is_wanted = False
    faults.stop()
    for lane in lanes:
        while lane.is_alive():
            lane.join(1)
            lane.check()
        lane.check()
    faults.check_deaths()
    return gauges, sum((lane.tally for lane in lanes), faults.tally)


def check_nothing_is_left(faults):
    """Look for leaks while the job still runs, since its end would free what had leaked."""

    def find(node):
        counts = nodes.counts(node.get_session_dir_path())
        left = {name: n for name, n in counts.items() if n and name not in may_remain}
        return left or spill_files(node)

    # An idle worker holds the code and the options of the functions that it has called.
    may_remain = *leaks.NOT_LEAKS, "objects", "inline_bytes"
    for node in faults.cluster.list_all_nodes():
        leaks.expect_nothing(partial(find, node), programs.PATIENCE_S)
    faults.kill_all_workers()
    for node in faults.cluster.list_all_nodes():
        nodes.check_nodes_are_empty(node.get_session_dir_path())
        nodes.check_no_tracebacks(node.get_session_dir_path())


def print_diagnostics(cluster):
    faulthandler.dump_traceback()
    for node in cluster.list_all_nodes():
        print(f"\nThe log of {node} ends:", *nodes.log_of(node).splitlines()[-LOG_LINES:], sep="\n")
    session = cluster.head_node.get_session_dir_path()
    for command in "status", "stack", "memory":
        print(f"\nraylite {command}:")
        subprocess.run([sys.executable, "-m", "raylite", command, "--address", session])
    open_tasks = [("state", "!=", "FINISHED"), ("state", "!=", "FAILED")]
    for row in state.list_tasks(filters=open_tasks, detail=True, raise_on_missing_output=False):
        print(row.task_id, row.name, row.state, row.node_id, row.waiting_for)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=randrange(10**6))
    parser.add_argument("--pause", type=float, default=0, help="mean seconds between two rounds")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    flags = f"--minutes {options.minutes:g} --seed {options.seed} --pause {options.pause:g}"
    print(f"ci/soak/cluster {flags}")
    os.environ["RAYLITE_TASK_HISTORY"] = str(TASK_HISTORY)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        faults = Faults(options.seed, Path(folder))
        ray.init(faults.head.get_session_dir_path())
        try:
            gauges, tally = soak(faults, Path(folder), options)
            check_nothing_is_left(faults)
        except Exception:
            traceback.print_exc()
            print_diagnostics(faults.cluster)
            sys.exit("The soak failed. The cause is above the diagnostics.")
        finally:
            faults.cluster.shutdown()
    print("Every node is empty again.", *(f"{n:9} {name}" for name, n in tally.items()), sep="\n")
    on_disk = ", ".join(f"{name} {n >> 20} MiB" for name, n in gauges.most_disk_bytes.items())
    print(f"{sum(gauges.spill_counts.values()):9} spill files. The most at once: {on_disk}.")
    if grown := gauges.judge():
        sys.exit(f"These grew by more than is allowed: {', '.join(grown)}.")
    missing = [name for name in REQUIRED if not tally[name]]
    missing += [f"spills on {name}" for name, n in gauges.most_disk_bytes.items() if not n]
    if missing:
        sys.exit(f"There were no {' and no '.join(missing)}. Give the soak more minutes.")


if __name__ == "__main__":
    main()
