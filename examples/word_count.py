"""Counts the words in a folder of text files, serially and then with tasks and an actor."""

import argparse
import os
import re
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path

import raylite as ray

SUFFIXES = (".txt", ".md", ".rst", ".py")
WORD = re.compile(r"[^\W\d_]+")
BATCHES_PER_CPU = 4


def count_words(paths):
    counts = Counter()
    for path in paths:
        counts.update(WORD.findall(path.read_text("utf-8", "replace").lower()))
    return counts


@ray.remote
class Tally:
    def __init__(self):
        self.counts = Counter()

    def add(self, counts):
        self.counts.update(counts)

    def total(self):
        return self.counts


def count_in_parallel(paths):
    count = ray.remote(count_words)
    tally = Tally.remote()
    batches = BATCHES_PER_CPU * int(ray.cluster_resources()["CPU"])
    # Each task's result goes straight to the actor: this process handles only refs.
    added = [tally.add.remote(count.remote(paths[i::batches])) for i in range(batches)]
    ray.get(added)
    return ray.get(tally.total.remote())


def find_texts(folder):
    """Return the text files, largest first, so that dealing them out gives even batches."""
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - {"site-packages", "dist-packages"}
        paths += [Path(parent, name) for name in names if name.endswith(SUFFIXES)]
    return sorted(filter(Path.is_file, paths), key=os.path.getsize, reverse=True)


def timed(function, *args):
    started = time.perf_counter()
    return function(*args), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    library = sysconfig.get_path("stdlib")
    parser.add_argument("folder", nargs="?", default=library, help="default: Python's library")
    folder = parser.parse_args().folder
    try:
        os.listdir(folder)  # os.walk would keep quiet about a missing folder.
        paths = find_texts(folder)
        size = sum(len(path.read_bytes()) for path in paths)  # Both runs start with a warm cache.
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if not paths:
        parser.error(f"{folder} has no files that end in {', '.join(SUFFIXES)}")
    print(f"Counting the words in {len(paths):,} files ({size / 1e6:.1f} MB) under {folder}")

    expected, serial_s = timed(count_words, paths)
    _, start_s = timed(ray.init, "local")
    counts, parallel_s = timed(count_in_parallel, paths)
    if counts != expected:
        sys.exit("The parallel counts differ from the serial ones.")

    commonest = ", ".join(word for word, _ in counts.most_common(5))
    print(f"Both found {counts.total():,} words, {len(counts):,} distinct. Commonest: {commonest}")
    print(f"serial   {serial_s:6.2f} s")
    print(f"parallel {parallel_s:6.2f} s, after {start_s:.2f} s to start raylite")


if __name__ == "__main__":
    main()
