"""Usage: python -m fuzzing, with tests/ on the path. `ci/sanitizers/fuzz` does that."""

import argparse
import hashlib
import random
import resource
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

from fuzzing import engine
from fuzzing.catalog import FINDINGS, TARGETS
from fuzzing.target import ACCEPTED

_REPLAY_BYTES = 32 << 20


def replay(name, target):
    for sample in target.samples():
        outcome = engine.run_limited(target, sample)
        assert outcome.startswith(ACCEPTED), f"{name}: a sample came to {outcome!r}"
    tracemalloc.start()
    for path in sorted(FINDINGS.glob(f"{name}/*")):
        print(f"{name}/{path.name}: ", end="", flush=True)
        print(ascii(engine.run_limited(target, path.read_bytes()))[:200])
        assert tracemalloc.get_traced_memory()[1] < _REPLAY_BYTES, "It took too much memory."
    tracemalloc.stop()


def explore(name, target, options):
    """Return whether there was a fault."""
    executions, outcomes, faults = engine.fuzz(target, options.seed, options.seconds, options.first)
    print(f"{name:10} {executions:9,} executions {outcomes:5} outcomes {len(faults):3} faults")
    for fault, data in faults.items():
        data = engine.shrink(target, data, fault, options.shrink_seconds)
        path = options.out / name / hashlib.sha256(data).hexdigest()[:8]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        print(f"  {path} ({len(data)} bytes): {fault}")
    return bool(faults)


def main():
    parser = argparse.ArgumentParser(prog="ci/sanitizers/fuzz")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--first", action="store_true", help="leave a target at its first fault")
    parser.add_argument("--shrink-seconds", type=float, default=10, help="for each fault")
    parser.add_argument("--out", type=Path, default="build/fuzz", help="for the faulting inputs")
    parser.add_argument("--replay", action="store_true", help=f"only run those in {FINDINGS}")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"There is no target {min(unknown)}. Choose from {', '.join(TARGETS)}.")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    has_failed = False
    if not options.replay:
        print(f"The seed is {options.seed}.")
    for name in options.targets or TARGETS:
        target = TARGETS[name]()
        if options.replay:
            replay(name, target)
        else:
            with suppress(Exception):  # So that children inherit what it imports.
                engine.run_limited(target, target.samples()[0])
            has_failed |= explore(name, target, options)
    if has_failed:
        sys.exit(f"To see a fault's report, move its input into {FINDINGS} and pass --replay.")


main()
