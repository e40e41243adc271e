"""How much memory is used and allowed: on this machine, in our cgroups and by each process.

File cache and the kernel's own caches are left out of every figure, since the kernel drops them
before it kills anything. Shared memory cannot be dropped, so it counts against the machine and the
cgroups.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raylite._base.cgroups import Cgroup, ancestry, read_fields, read_int, read_text

STORE_SHARE = 0.3  # Of a node's memory, for an object store whose size is not given.

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# Past this limit the kernel slows a cgroup down, but never kills in it.
_THROTTLE_FILE = "memory.high"
# By cgroup version.
_LIMIT_FILES = {1: ["memory.limit_in_bytes"], 2: ["memory.max", _THROTTLE_FILE]}
_EVENTS_FILE = {1: "memory.oom_control", 2: "memory.events"}


class Usage(NamedTuple):
    """One limit, and how much of it is used."""

    used_bytes: int
    limit_bytes: int
    source: str
    folder: str = ""  # The cgroup's folder, or empty if the limit is the machine's.
    is_fatal: bool = True  # Whether the kernel kills once this limit and the swap are used up.
    swap_used_bytes: int = 0
    swap_limit_bytes: int = 0

    def headroom(self, share: float = 1.0) -> float:
        return self.limit_bytes * share - self.used_bytes

    def with_swap(self) -> Usage:
        """The same, with swap counted as memory. The methods below describe such a figure."""
        return self._replace(
            used_bytes=self.used_bytes + self.swap_used_bytes,
            limit_bytes=self.limit_bytes + self.swap_limit_bytes,
        )

    def describe(self) -> str:
        return f"{self.source} was using {format_bytes(self.used_bytes)} of {self.describe_limit()}"

    def describe_limit(self) -> str:
        swap = " and swap" * (self.swap_limit_bytes > 0)
        return f"its {format_bytes(self.limit_bytes)} of memory{swap}"


def tightest(usages: Iterable[Usage], share: float = 1.0) -> Usage:
    """The one nearest to using `share` of its limit."""
    return min(usages, key=lambda usage: usage.headroom(share))


def nearest_to_kill(usages: Iterable[Usage], share: float = 1.0) -> Usage:
    """The tightest of the limits at which the kernel kills, with swap counted as memory."""
    return tightest((usage.with_swap() for usage in usages if usage.is_fatal), share)


class MemoryGauge:
    """Reads every limit on this process afresh at each call, since limits can change."""

    def __init__(self, root: str = "", groups: list[Cgroup] | None = None) -> None:
        """Given the `groups` of another process's gauge, read that process's limits."""
        self._root = root
        groups = ancestry("memory", root) if groups is None else groups
        self.groups = groups[:1] + [
            group for group in groups[1:] if read_int(f"{group.folder}/memory.use_hierarchy") != 0
        ]
        # The innermost cgroup whose processes the kernel kills all together, as in Kubernetes.
        self.oom_group = next(
            (group for group in groups if read_int(f"{group.folder}/memory.oom.group")), None
        )

    def usages(self) -> list[Usage]:
        """Each limit of each cgroup, and last the machine's."""
        info = read_fields(f"{self._root}/proc/meminfo")
        total = info.get("MemTotal") or os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
        cache = info.get("Active(file)", 0) + info.get("Inactive(file)", 0)
        available = info.get("MemAvailable", info.get("MemFree", total) + cache)
        swap = info.get("SwapTotal", 0)
        swapped = swap - info.get("SwapFree", 0) - info.get("SwapCached", 0)
        machine = Usage(max(0, total - available), total, "this machine", "", True, swapped, swap)
        limited = [each for group in self.groups for each in self._group_usages(group, total, info)]
        return [*limited, machine]

    def usage(self, share: float = 1.0) -> Usage:
        """The tightest limit on memory itself. Past it, programs swap, slow down or are killed."""
        return tightest(self.usages(), share)

    def limit_bytes(self) -> int:
        return min(usage.limit_bytes for usage in self.usages())

    def available_bytes(self) -> int:
        return max(0, int(self.usage().headroom()))

    def kills_all_at(self, usage: Usage) -> bool:
        """Whether the kernel kills our whole cgroup when this limit is reached."""
        group = self.oom_group
        return group is not None and f"{group.folder}/".startswith(f"{usage.folder}/")

    def oom_kills(self) -> int:
        """A running count of the kernel's OOM kills in our cgroup, or else on the machine."""
        return self.oom_counter()[1]

    def oom_counter(self) -> tuple[str, int]:
        """Return the file that counts OOM kills, and the count."""
        paths = [f"{group.folder}/{_EVENTS_FILE[group.version]}" for group in self.groups]
        for path in [*paths, f"{self._root}/proc/vmstat"]:
            if (count := read_fields(path).get("oom_kill")) is not None:
                return path, count
        return "", 0

    def _group_usages(self, group: Cgroup, total: int, info: dict[str, int]) -> Iterator[Usage]:
        """`total` is the machine's memory, and `info` its /proc/meminfo."""
        folder = group.folder
        limits = {file: read_int(f"{folder}/{file}") for file in _LIMIT_FILES[group.version]}
        if group.version == 1 and group is self.groups[-1]:
            # v1 also reveals a limit on the ancestors that a container cannot see.
            inherited = "hierarchical_memory_limit"
            limits[inherited] = read_fields(f"{folder}/memory.stat").get(inherited)
        # v1 spells "no limit" as a huge number that depends on the word and page size.
        binding = {key: n for key, n in limits.items() if n is not None and n <= total}
        if not binding:
            return
        stat = read_fields(f"{folder}/memory.stat")
        used = (
            _v1_used_bytes(folder, stat, info)
            if group.version == 1
            else v2_used_bytes(folder, stat)
        )
        for setting, limit in binding.items():
            swap = self._swap(group, limit, stat, info) if info.get("SwapTotal") else (0, 0)
            source = f"cgroup {group.name} ({setting})"
            yield Usage(used, limit, source, folder, setting != _THROTTLE_FILE, *swap)

    def _swap(
        self, group: Cgroup, limit: int, stat: dict[str, int], info: dict[str, int]
    ) -> tuple[int, int]:
        """The swap that a cgroup uses, and the most that it can have beside a `limit` on memory."""
        free = info.get("SwapFree", 0)
        if group.version == 1:
            swappiness = read_int(f"{self.groups[0].folder}/memory.swappiness")
            used = stat.get("total_swap", 0)
            if (both := stat.get("hierarchical_memsw_limit")) is not None:
                free = min(free, both - limit - used)
            twice = 0  # Only v2 counts a page twice while it is in both memory and swap.
        else:
            swappiness = read_int(f"{self._root}/proc/sys/vm/swappiness")
            used = read_int(f"{group.folder}/memory.swap.current") or 0
            for _, folder, _ in self.groups:
                if (most := read_int(f"{folder}/memory.swap.max")) is not None:
                    taken = read_int(f"{folder}/memory.swap.current") or 0
                    free = min(free, max(0, most - taken))
            twice = min(used, stat.get("swapcached", 0))
        # At a swappiness of 0, the kernel kills in a cgroup rather than swap.
        return used - twice, used + (0 if swappiness == 0 else free)


def v2_used_bytes(folder: str, stat: dict[str, int]) -> int:
    """What a cgroup uses, given its memory.stat. The *_file counters leave out shared memory."""
    cache = sum(stat.get(key, 0) for key in ("active_file", "inactive_file", "slab_reclaimable"))
    return max(0, (read_int(f"{folder}/memory.current") or 0) - cache)


def _v1_used_bytes(folder: str, stat: dict[str, int], info: dict[str, int]) -> int:
    """v1 does not say how much of a cgroup's kernel memory is cache, so assume the most.

    If that is too much, the kernel kills a worker in the monitor's place. If it were too little,
    the monitor would kill work that fits.
    """
    kernel = read_int(f"{folder}/memory.kmem.usage_in_bytes") or 0
    cache = min(kernel, info.get("SReclaimable", kernel))
    cache += stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
    return max(0, (read_int(f"{folder}/memory.usage_in_bytes") or 0) - cache)


def private_bytes(pid: int, root: str = "") -> int:
    """Resident memory that is neither a file nor shared memory; 0 if the process is gone."""
    pages = read_text(f"{root}/proc/{pid}/statm").split()
    return max(0, int(pages[1]) - int(pages[2])) * _PAGE_BYTES if pages else 0


def cpu_seconds(pid: int, root: str = "") -> float:
    """User and system time of all the process's threads; 0.0 if it is gone."""
    # The name before these fields may itself hold spaces and brackets.
    fields = read_text(f"{root}/proc/{pid}/stat").rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") if fields else 0.0


def mebibytes_in(variable: str, default_mib: int) -> int:
    """Return in bytes the size that an environment variable gives in MiB."""
    text = os.environ.get(variable) or str(default_mib)
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number of MiB, not {text!r}")
    return int(text) << 20


def format_bytes(n: float) -> str:
    if abs(n) < 1024:
        return f"{n:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        n /= 1024
        if abs(round(n, 1)) < 1024:
            return f"{n:.1f} {unit}"
    return f"{n / 1024:.1f} PiB"
