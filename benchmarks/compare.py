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


def run(name, cpus, windows, window_s, script="workloads.py"):
    """Run an engine in a process of its own. Return its rates, and how long the process took."""
    uses_network = name in ENGINES and ENGINES[name].uses_network
    isolation = [HERE.parent / "ci" / "no-network"] if uses_network else []
    with tempfile.NamedTemporaryFile("r") as report, tempfile.TemporaryFile("w+") as log:
        settings = json.dumps([name, cpus, windows, window_s, report.name])
        command = [*isolation, sys.executable, HERE / script, settings]
        environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
        started = time.perf_counter()
        code = subprocess.call(command, env=environment, stdout=log, stderr=log)
        elapsed_s = time.perf_counter() - started
        if code:
            log.seek(0)
            sys.exit(f"{log.read()}\n{name} failed with exit code {code}.")
        return json.load(report), elapsed_s


def announce(name):
    print(f"Measuring {name}...", file=sys.stderr)


def measure(name, cpus, windows, window_s):
    announce(name)
    samples, _ = run(name, cpus, windows, window_s)
    samples[SCRIPT_TITLE] = [1000 * run(name, cpus, 0, 0)[1] for _ in range(windows)]
    return samples


def cell(samples):
    if not samples:
        return "n/a"
    median = statistics.median(samples)
    spread = (max(samples) - min(samples)) / 2 / median
    return f"{median:,.{0 if median >= 10 else 1}f} ±{spread:.0%}"


def heading(name):
    try:
        return f"{name} {importlib.metadata.version(ENGINES[name].module)}"
    except importlib.metadata.PackageNotFoundError:
        return name


def parse_options(description, engines):
    """Return the engines' names, the CPUs, and the number and length of the windows."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--quick", action="store_true", help="only show that everything runs")
    options = parser.parse_args()
    for name in options.engines:
        if importlib.util.find_spec(ENGINES[name].module) is None:
            parser.error(f"{name} is not installed. Use `make bench`, or choose other --engines")
    windows, window_s = (2, 0.05) if options.quick else (5, 0.5)
    return options.engines, len(os.sched_getaffinity(0)), windows, window_s


def print_table(titles, columns, cpus, windows):
    print(f"| Workload | {' | '.join(columns)} |")
    print("|---|" + "--:|" * len(columns))
    for title in titles:
        print(f"| {title} | {' | '.join(cell(each.get(title)) for each in columns.values())} |")
    print(
        f"\nThe median of {windows} samples, ± half their range. {cpus} CPUs, "
        f"{platform.machine()}, Python {platform.python_version()}."
    )


def main():
    names, cpus, windows, window_s = parse_options(__doc__, list(ENGINES))
    columns = {heading(name): measure(name, cpus, windows, window_s) for name in names}
    print_table([*WORKLOADS, SCRIPT_TITLE], columns, cpus, windows)


if __name__ == "__main__":
    main()
