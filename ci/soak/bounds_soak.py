"""Checks at full size what a daemon must bound. Run it on an idle machine, and `memory` as root.

memory  5 GB of values of each size, by each route, with stores of 100 MB under caps of 800 MB
pauses  the longest wait for the daemon while five million objects are listed, lost and dropped
costs   the daemon's CPU time for ten times the work, where each task is unlike the others
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import psutil

import raylite as ray
from raylite._base.cgroups import read_fields
from raylite._client import runtime
from raylite._protocol import requests
from raylite.cluster_utils import Cluster
from support.cgroups import child_cgroup
from support.leaks import daemon_counts
from support.value_routes import ROUTES
from support.waiting import wait_until

MB = 10**6
LONGEST_PAUSE_S = 0.05
HOLDER = """
import sys, time, raylite as ray
ray.init(address=sys.argv[1])
count = int(sys.argv[2])
{}
print(flush=True)
time.sleep(3600)
"""
PUTS = "refs = [ray.put(number) for number in range(count)]"
TASKS = """
nap = ray.remote(lambda: time.sleep(3600))
refs = [nap.remote() for _ in range(count)]
"""
CALLS = """
@ray.remote
class Sleeper:
    def nap(self): time.sleep(3600)
sleeper = Sleeper.remote()
refs = [sleeper.nap.remote() for _ in range(count)]
"""
FOREIGN = """
make = ray.remote(resources={"other": 1})(lambda n: [ray.put(number) for number in range(n)])
refs = [ref for _ in range(count // 10_000) for ref in ray.get(make.remote(10_000))]
"""


def memory(options):
    for size in options.sizes:
        for route in options.routes:
            command = [sys.executable, "-m", "support.value_routes", route]
            command += map(str, (size, options.megabytes * MB // size, 100 * MB))
            began_at = time.monotonic()
            with child_cgroup("memory", 800 * MB) as group, child_cgroup("memory", 800 * MB) as far:
                command.append(far.folder)
                run = subprocess.run(command, preexec_fn=group.enter, stdout=subprocess.PIPE)
                events = "memory.oom_control", "memory.events"
                files = [each.folder / name for each in (group, far) for name in events]
                kills = sum(read_fields(file).get("oom_kill", 0) for file in files)
            grown = f"{int(run.stdout) / MB:.0f} MB" if run.returncode == 0 else "FAILED"
            took = f"{time.monotonic() - began_at:.0f} s"
            print(f"{size:>9} B {route:<17} a daemon grew by {grown}, in {took}", flush=True)
            yield run.returncode == 0 and not kills


@contextmanager
def holder(cluster, program, count):
    command = [sys.executable, "-c", HOLDER.format(program), cluster.address, str(count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def is_responsive(name, is_over):
    """Ping the daemon until `is_over()`, and report the longest wait."""
    longest_s, began_at = 0.0, time.monotonic()
    while True:
        asked_at = time.monotonic()
        has_ended = is_over()
        runtime.current.client.request(requests.Ping())
        longest_s = max(longest_s, time.monotonic() - asked_at)
        if has_ended:
            break
        time.sleep(0.001)
    took_s = time.monotonic() - began_at
    print(f"{name:<44} longest wait {longest_s * 1000:3.0f} ms, in {took_s:.1f} s", flush=True)
    return longest_s < LONGEST_PAUSE_S


def during(cluster, *words, **variables):
    command = [sys.executable, "-m", "raylite", *words, "--address", cluster.address]
    quiet = {"stdout": subprocess.DEVNULL, "env": os.environ | variables}
    with subprocess.Popen(command, **quiet) as process:
        return is_responsive(f"raylite {' '.join(words)}", lambda: process.poll() is not None)


def pauses(options):
    folder, count = os.environ["RAYLITE_TMPDIR"], options.count
    cluster = Cluster(True, True, {"num_cpus": 2})

    def is_empty():
        return daemon_counts()["objects"] < 100

    def for_a_while():
        deadline = time.monotonic() + 8
        return lambda: time.monotonic() > deadline

    try:
        node = cluster.add_node(num_cpus=1)
        with holder(cluster, PUTS, count):
            token = f"{folder}/raylite-{os.geteuid()}/cluster_token"
            yield during(
                cluster, "status", RAYLITE_TMPDIR=f"{folder}/far", RAYLITE_TOKEN_FILE=token
            )
            yield during(cluster, "memory")
            yield during(cluster, "list", "objects")
            os.kill(node.pid, signal.SIGKILL)
            yield is_responsive("another node dies", for_a_while())
        yield is_responsive("the program that holds the objects dies", is_empty)
        for name, program in ("tasks", TASKS), ("calls", CALLS):
            with holder(cluster, program, count):
                yield during(cluster, "list", "tasks")
            yield is_responsive(f"a program with waiting {name} dies", is_empty)
        node = cluster.add_node(num_cpus=1, resources={"other": 1})
        with holder(cluster, FOREIGN, count):
            wait_until(lambda: daemon_counts()["objects"] >= count)
            os.kill(node.pid, signal.SIGKILL)
            yield is_responsive("the node that owns the objects dies", for_a_while())
    finally:
        ray.shutdown()
        cluster.shutdown()


def costs(_):
    kinds = {
        "amounts of memory": lambda number: {"memory": MB + number},
        "amounts, of which few fit at once": lambda number: {"memory": 600 * MB + number},
        "amounts, with no CPUs": lambda number: {"memory": MB + number, "num_cpus": 0},
        "rising priorities": lambda number: {"priority": number % 2000 - 1000},
        "both": lambda number: {"memory": MB + number, "priority": 1000 - number % 2000},
    }
    cluster = Cluster(True, True, {"num_cpus": 2, "memory": 1000 * MB})
    daemon = psutil.Process(cluster.head_node.pid)
    echo, nap = ray.remote(lambda number: number), ray.remote(lambda: time.sleep(1))
    try:
        for name, options_for in kinds.items():
            spent_s = []
            for count in (2000, 20_000):
                before_s, _ = sum(daemon.cpu_times()[:2]), [nap.remote(), nap.remote()]
                refs = [echo.options(**options_for(each)).remote(each) for each in range(count)]
                assert ray.get(refs) == list(range(count))
                spent_s.append(sum(daemon.cpu_times()[:2]) - before_s)
            print(f"{name:<36} {spent_s[0]:.2f} s, then {spent_s[1]:.2f} s", flush=True)
            yield spent_s[1] < 20 * spent_s[0]
    finally:
        ray.shutdown()
        cluster.shutdown()


def main():
    checks = {each.__name__: each for each in (memory, pauses, costs)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[4096, 50_000, 200_000, 1000])
    parser.add_argument("--megabytes", type=int, default=5000)
    parser.add_argument("--count", type=int, default=5_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"RAYLITE_TMPDIR": folder, "RAYLITE_INCLUDE_DASHBOARD": "0"}
        outcomes = list(checks[options.check](options))
    sys.exit(f"{outcomes.count(False)} checks failed." if False in outcomes else 0)


if __name__ == "__main__":
    main()
