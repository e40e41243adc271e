"""Runs each case at its full size and at a tenth, and prints the time per item in a table."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from scale_cases import CASES

SCRIPT = Path(__file__).resolve().with_name("scale_cases.py")
ALLOWED_RATIO = 1.5
TIMEOUT_S = 600


def sample(title, size):
    """Return the microseconds for each item, and the bytes if the case measures them."""
    command = [sys.executable, SCRIPT, title, str(size)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT_S)
    seconds, grown_bytes = json.loads(done.stdout.splitlines()[-1])
    return 1e6 * seconds / size, grown_bytes and grown_bytes / size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose titles have one")
    parser.add_argument("--samples", type=int, default=3)
    options = parser.parse_args()
    titles = [each for each in CASES if any(word in each for word in options.words or [""])]
    if not titles:
        parser.error(f"no title has any of {options.words}. They are: {'; '.join(CASES)}")

    print("| Case | Size | µs each | At a tenth of the size | Ratio |\n|---|--:|--:|--:|--:|")
    notes, too_slow = [], []
    for title in titles:
        size = CASES[title][1]
        pairs = [(sample(title, size), sample(title, size // 10)) for _ in range(options.samples)]
        full_us, tenth_us = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
        ratio = full_us / tenth_us
        cells = title, f"{size:,}", f"{full_us:,.1f}", f"{tenth_us:,.1f}", f"{ratio:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)
        if item_bytes := max(full[1] or 0 for full, _ in pairs):
            notes.append(f"{title}: {item_bytes:,.0f} bytes each, in the driver and the daemon.")
        if ratio > ALLOWED_RATIO:
            too_slow.append(title)
    print("", *notes, sep="\n")
    if too_slow:
        sys.exit(f"Over {ALLOWED_RATIO} times the time for each item: {'; '.join(too_slow)}.")


if __name__ == "__main__":
    main()
