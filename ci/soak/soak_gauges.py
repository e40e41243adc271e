"""What the soak measures, and how much each measure may grow between an early and a late window."""

import ctypes
import os
from array import array
from collections import defaultdict
from statistics import median

import psutil

from support import nodes

# A window's median ignores the work in flight, and the first part of a run fills caches.
EARLY, LATE = (0.2, 0.4), (0.8, 1.0)
ALLOWED_GROWTH = {
    "MiB": 6,
    "descriptors": 12,
    "threads": 3,
    "mappings": 30,
    "processes": 5,
    "spill files": 20,
    "jobs": 2,
    # Each cached set of task options has records and routes, and rare sets turn up late. The
    # routes of a dropped set last until the daemon's next full garbage collection.
    "records": 150,
    "routes": 150,
}
_M_MMAP_THRESHOLD = -3


class Gauges:
    def __init__(self, lasting_nodes, pids):
        """Each argument maps names to the nodes or processes that live for the whole run."""
        # With the default threshold, malloc keeps freed arrays for each of the driver's threads.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        self._nodes = lasting_nodes
        pids = pids | {name: node.pid for name, node in lasting_nodes.items()}
        self._processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        self._progress = array("d")
        self._series = defaultdict(lambda: array("d"))  # Small, since the driver is measured too.
        self.spill_counts = {}  # By session. Spill files are numbered from 1.
        self.most_disk_bytes = defaultdict(int)

    def sample(self, progress, mortal):
        """`progress` goes from 0 to 1."""
        now = {("all", "processes"): len(psutil.Process().children(recursive=True))}
        for name, process in self._processes.items():
            memory = process.memory_info()
            now[name, "MiB"] = (memory.rss - memory.shared) / 2**20
            now[name, "descriptors"] = process.num_fds()
            now[name, "threads"] = process.num_threads()
            with open(f"/proc/{process.pid}/maps") as lines:
                now[name, "mappings"] = sum(1 for _ in lines)
        for name, node in (self._nodes | ({"mortal": mortal} if mortal else {})).items():
            session = node.get_session_dir_path()
            counts, files = nodes.counts(session), spill_files(node)
            self.spill_counts[session] = max([self.spill_counts.get(session, 0), *map(int, files)])
            self.most_disk_bytes[name] = max(self.most_disk_bytes[name], counts["disk_bytes"])
            if node is not mortal:
                now[name, "records"], now[name, "spill files"] = counts["objects"], len(files)
                now[name, "jobs"], now[name, "routes"] = counts["known_jobs"], counts["routes"]
        self._progress.append(progress)
        for key, value in now.items():
            self._series[key].append(value)

    def describe(self, since):
        """Return the medians of the latest samples, with a column for each process."""
        units = defaultdict(list)
        for key in self._series:
            units[key[1]].append(f"{self._median(key, since, 1):.{key[1] == 'MiB':d}f}")
        return "; ".join(f"{unit} {' '.join(values)}" for unit, values in units.items())

    def judge(self):
        """Print both windows, and return what has grown too much."""
        grown = []
        print(f"{'':24}{'Early':>8}{'Late':>8}{'Allowed':>9}")
        for key in self._series:
            early, late = self._median(key, *EARLY), self._median(key, *LATE)
            name, allowed = ": ".join(key), ALLOWED_GROWTH[key[1]]
            print(f"{name:24}{early:8.1f}{late:8.1f}{allowed:+9}")
            if late - early > allowed:
                grown.append(name)
        return grown

    def _median(self, key, start, end):
        samples = zip(self._progress, self._series[key], strict=True)
        return median(value for progress, value in samples if start <= progress <= end)


def spill_files(node):
    return os.listdir(f"{node.get_session_dir_path()}/spill")
