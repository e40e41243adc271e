"""Runs the same workloads on raylite, Ray, multiprocessing.Pool and Dask, and prints a table."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from engines import ENGINES
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
SCRIPT_TITLE = "Whole script, ms (less is better)"


def run(name, cpus, windows, window_s):
    """Run an engine in a process of its own. Return its rates, and how long the process took."""
    isolation = [HERE.parent / "ci" / "no-network"] if ENGINES[name].uses_network else []
    with tempfile.NamedTemporaryFile("r") as report, tempfile.TemporaryFile("w+") as log:
        settings = json.dumps([name, cpus, windows, window_s, report.name])
        command = [*isolation, sys.executable, HERE / "workloads.py", settings]
        environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
        started = time.perf_counter()
        code = subprocess.call(command, env=environment, stdout=log, stderr=log)
        elapsed_s = time.perf_counter() - started
        if code:
            log.seek(0)
            sys.exit(f"{log.read()}\n{name} failed with exit code {code}.")
        return json.load(report), elapsed_s


def measure(name, cpus, windows, window_s):
    print(f"Measuring {name}...", file=sys.stderr)
    samples, _ = run(name, cpus, windows, window_s)
    samples[SCRIPT_TITLE] = [1000 * run(name, cpus, 0, 0)[1] for _ in range(windows)]
    return samples


def cell(samples):
    if not samples:
        return "n/a"
    median = statistics.median(samples)
    return f"{median:,.0f} ±{(max(samples) - min(samples)) / 2 / median:.0%}"


def heading(name):
    try:
        return f"{name} {importlib.metadata.version(ENGINES[name].module)}"
    except importlib.metadata.PackageNotFoundError:
        return name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--quick", action="store_true", help="only show that everything runs")
    options = parser.parse_args()
    for name in options.engines:
        if importlib.util.find_spec(ENGINES[name].module) is None:
            parser.error(f"{name} is not installed. Use `make bench`, or choose other --engines")
    cpus = len(os.sched_getaffinity(0))
    windows, window_s = (2, 0.05) if options.quick else (5, 0.5)
    columns = {name: measure(name, cpus, windows, window_s) for name in options.engines}

    print(f"| Workload | {' | '.join(map(heading, columns))} |")
    print("|---|" + "--:|" * len(columns))
    for title in [*WORKLOADS, SCRIPT_TITLE]:
        print(f"| {title} | {' | '.join(cell(each.get(title)) for each in columns.values())} |")
    print(
        f"\nThe median of {windows} samples, ± half their range. {cpus} CPUs, "
        f"{platform.machine()}, Python {platform.python_version()}."
    )


if __name__ == "__main__":
    main()
