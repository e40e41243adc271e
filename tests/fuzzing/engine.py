"""Runs targets in forked children, so that a crash or a hang is a finding like any other.

There is no coverage to steer by, since gcc has no instrumentation that libFuzzer reads. An input is
kept for further mutation if its outcome is new, apart from the numbers and quotations in it.
"""

import os
import random
import re
import signal
import struct
import sys
import time
import traceback
from mmap import mmap

from raylite._base.syscalls import memfd_create

LARGEST_INPUT_BYTES = 1 << 16
_CPU_LIMIT_S = 3
_SLEEP_LIMIT_S = 60
_DEATH_LIMIT = 20
_FAILURE_LIMIT = 500  # Each may leak a descriptor.
_CORPUS_LIMIT = 2000
_PROGRESS = struct.Struct("QQQ")  # Executions, outcomes, and the size of the input that follows.
_ACCIDENTS = re.compile(r"""b?'.*'|b?".*"|\b[0-9a-f]{32}\b|\d+""")


def fuzz(target, seed, seconds, stops_at_first):
    """Return the counts of executions and of outcomes, and an input for each kind of fault."""
    deadline, faults, counts = time.monotonic() + seconds, {}, [0, 0]
    for life in range(_DEATH_LIMIT):
        with mmap(-1, _PROGRESS.size + LARGEST_INPUT_BYTES) as progress:
            rng = random.Random(f"{seed}/{life}")
            lines, death = _in_child(_explore, target, rng, deadline, progress, stops_at_first)
            executions, outcomes, size = _PROGRESS.unpack_from(progress)
            last_input = progress[_PROGRESS.size :][:size]
        counts = [counts[0] + executions, max(counts[1], outcomes)]
        for line in lines:
            data, _, fault = line.partition(" ")
            faults.setdefault(fault, bytes.fromhex(data))
        if death is not None:
            faults.setdefault(death, last_input)
        if death is None or stops_at_first or time.monotonic() > deadline:
            break
    return *counts, faults


def fault_of(target, data):
    """Return the kind of fault that an input causes, or None."""
    lines, death = _in_child(lambda say: say(_attempt(target, data)[1] or ""))
    return death or lines[0] or None


def shrink(target, data, fault, seconds):
    """Return as short an input with the same fault as there is time to find."""
    deadline = time.monotonic() + seconds
    for step in (1 << bit for bit in reversed(range(len(data).bit_length()))):
        for at in reversed(range(0, len(data), step)):
            shorter = data[:at] + data[at + step :]
            if time.monotonic() < deadline and fault_of(target, shorter) == fault:
                data = shorter
    return data


def run_limited(target, data):
    """Run it. If it spins or sleeps for long, a signal ends this process."""
    signal.setitimer(signal.ITIMER_PROF, _CPU_LIMIT_S)
    signal.alarm(_SLEEP_LIMIT_S)
    try:
        return target.run(data)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)


def _explore(say, target, rng, deadline, progress, stops_at_first):
    samples = target.samples()
    corpus, outcomes, faults, executions = list(samples), set(), set(), 0
    failures_left = 1 if stops_at_first else _FAILURE_LIMIT
    while time.monotonic() < deadline and failures_left:
        parent = rng.choice(rng.choice((samples, corpus)))
        data = target.mutate(rng, parent, rng.choice(corpus))[:LARGEST_INPUT_BYTES]
        executions += 1
        record = _PROGRESS.pack(executions, len(outcomes), len(data)) + data
        progress[: len(record)] = record
        outcome, fault = _attempt(target, data)
        failures_left -= fault is not None
        if fault is None and outcome not in outcomes and len(corpus) < _CORPUS_LIMIT:
            outcomes.add(outcome)
            corpus.append(data)
        elif fault is not None and fault not in faults:
            faults.add(fault)
            say(f"{data.hex()} {fault}")


def _attempt(target, data):
    """Return the outcome and None, or None and the kind of fault."""
    try:
        return _ACCIDENTS.sub("", run_limited(target, data)), None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return None, f"{type(error).__name__} at {os.path.basename(place.filename)}:{place.lineno}"


def _in_child(work, *arguments):
    """Return the lines that `work` has said, and None or how the child died."""
    with (
        open(memfd_create("said"), "r+", buffering=1) as said,
        open(memfd_create("stderr"), errors="replace") as stderr,
    ):
        sys.stdout.flush()
        if not (pid := os.fork()):
            try:
                os.dup2(stderr.fileno(), 2)
                work(lambda line: print(line, file=said), *arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        said.seek(0)
        stderr.seek(0)
        return said.read().splitlines(), _describe_death(code, stderr.read()) if code else None


def _describe_death(code, stderr):
    if found := re.search(r"SUMMARY: (.*)|(\S+: runtime error: \D*)", stderr):
        return re.sub(r"\S*/|\+0x\w+", "", found[1] or found[2])
    if -code in (signal.SIGPROF, signal.SIGALRM):
        return "A hang"
    return signal.Signals(-code).name if code < 0 else f"Exit code {code}: {stderr[-2000:]}"
