"""The workloads, and the process that runs them on one engine for compare.py.

A workload is a generator. Each step does some work, checks its results, and yields how many
units it did. One that yields nothing does not apply to the engine.
"""

import itertools
import json
import sys
import time
from pathlib import Path

from engines import ENGINES

FLOATS_PER_MB = 1_000_000 // 8


def successor(number):
    return number + 1


def busy_successor(number):
    until = time.thread_time() + 0.001
    while time.thread_time() < until:
        pass
    return number + 1


def pick(array, index):
    return float(array[index])


def filled(size, value):
    import numpy

    return numpy.full(size, float(value))


class Counter:
    count = 0

    def step(self):
        self.count += 1
        return self.count


def check(results, expected):
    if results != expected:
        raise SystemExit(f"Wrong result: got {results!r:.200}, expected {expected!r:.200}.")


def batches(engine, function, size):
    submit = engine.task(function)
    for first in itertools.count(0, size):
        results = engine.gather([submit(number) for number in range(first, first + size)])
        check(results, list(range(first + 1, first + size + 1)))
        yield size


def actor_calls(engine):
    if hasattr(engine, "actor"):
        step = engine.actor(Counter, "step")
        for count in itertools.count(1):
            check(step(), count)
            yield 1


def actor_starts(engine):
    if hasattr(engine, "new_actors"):
        start_and_call = engine.new_actors(Counter, "step")
        while True:
            check(start_and_call(8), [1] * 8)
            yield 8


def shared_array(engine):
    import numpy

    array = engine.share(numpy.arange(8 * FLOATS_PER_MB, dtype=float))
    submit = engine.task(pick)
    indexes = list(range(0, 8 * FLOATS_PER_MB, 20_000))
    while True:
        check(engine.gather([submit(array, index) for index in indexes]), indexes)
        yield len(indexes)


def returned_arrays(engine):
    submit = engine.task(filled)
    size, values = 8 * FLOATS_PER_MB, range(1, 9)
    while True:
        arrays = engine.gather([submit(size, value) for value in values])
        check([array.sum() for array in arrays], [size * value for value in values])
        del arrays
        yield 8 * len(values)


WORKLOADS = {
    "Round trips/s": lambda engine: batches(engine, successor, 1),
    "Empty tasks/s": lambda engine: batches(engine, successor, 500),
    "1 ms tasks/s": lambda engine: batches(engine, busy_successor, 200),
    "Actor round trips/s": actor_calls,
    "Tasks/s that share an 8 MB array": shared_array,
    "MB/s returned in 8 MB arrays": returned_arrays,
    "Actors started/s": actor_starts,
}


def rate(steps, window_s):
    """Return the units a second over one window, which ends with a whole step."""
    units, started = 0, time.perf_counter()
    for count in steps:
        units += count
        if (elapsed_s := time.perf_counter() - started) >= window_s:
            return units / elapsed_s
    return None


def measure_rates(engine, workloads, windows, window_s):
    rates = {}
    for title, workload in workloads.items():
        steps = workload(engine)
        if rate(steps, window_s) is not None:  # The first window warms up.
            rates[title] = [rate(steps, window_s) for _ in range(windows)]
        steps.close()
    return rates


def main(name, cpus, windows, window_s, report):
    """With no windows, this is the shortest whole script: start, run one task, and stop."""
    engine = ENGINES[name](cpus)
    try:
        next(batches(engine, successor, 1))
        rates = measure_rates(engine, WORKLOADS, windows, window_s) if windows else {}
    finally:
        engine.close()
    Path(report).write_text(json.dumps(rates))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
