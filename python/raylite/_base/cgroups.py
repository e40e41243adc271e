"""This process's control groups, v1 or v2, and readers for the kernel's small files.

A file that cannot be read counts as empty, so nothing here raises. `root` is put before every
path, which lets tests supply their own /proc and /sys.
"""

import os
from typing import NamedTuple

# The two cgroups into which `worker_cgroup` may divide a node's own.
WORKERS_CGROUP, OTHERS_CGROUP = "raylite-workers", "raylite-others"


def read_text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def read_int(path: str) -> int | None:
    """The count in a file, or None: also for "max" and -1, which mean no limit."""
    text = read_text(path).strip()
    return int(text) if text.isdecimal() else None


def read_fields(path: str) -> dict[str, int]:
    """The first number of each line like "name 1" or "Name: 1 kB", with sizes in bytes."""
    fields = {}
    for line in read_text(path).splitlines():
        words = line.split()
        if len(words) > 1 and words[1].isdecimal():
            fields[words[0].rstrip(":")] = int(words[1]) * (1024 if words[-1] == "kB" else 1)
    return fields


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def process_ids(root: str = "") -> list[int]:
    return [int(name) for name in list_folder(f"{root}/proc") if name.isdecimal()]


class Cgroup(NamedTuple):
    name: str  # As /proc/self/cgroup spells it.
    folder: str
    version: int


def ancestry(controller: str, root: str = "") -> list[Cgroup]:
    """This process's cgroup for a controller, then each ancestor that is visible from here.

    The cgroups that raylite makes are left out: they come and go, and their limit follows the rest.
    """
    version, name = 2, ""
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):  # In a hybrid layout, v1 has the controller.
            version, name = 1, path
            break
        if not controllers:
            name = path
    if not name:
        return []
    if name.endswith((f"/{WORKERS_CGROUP}", f"/{OTHERS_CGROUP}")):
        name = os.path.dirname(name)

    best: list[Cgroup] = []
    for point, top in _mounts(controller, version, root).items():
        # A container's mount often shows a subtree, whose top is then not the hierarchy's.
        if top.startswith("/.."):  # Mounted from above our namespace: the way down is unknown.
            steps = []
        elif f"{name}/".startswith(f"{top}/") and "/../" not in f"{name}/":
            steps = [step for step in name[len(top) :].split("/") if step]
        else:
            continue
        tails = ["".join(f"/{step}" for step in steps[:n]) for n in range(len(steps), -1, -1)]
        groups = [Cgroup(top + tail or "/", root + point + tail, version) for tail in tails]
        best = max(best, [group for group in groups if os.path.isdir(group.folder)], key=len)
    return best


def _mounts(controller: str, version: int, root: str) -> dict[str, str]:
    """Map mount points to the cgroup at their top. A later mount hides an earlier one."""
    mounts = {}
    for line in read_text(f"{root}/proc/self/mountinfo").splitlines():
        mount, found, options = line.partition(" - cgroup " if version == 1 else " - cgroup2 ")
        if found and (version == 2 or controller in options.rpartition(" ")[2].split(",")):
            top, point = mount.split(" ")[3:5]
            mounts[_unescape(point)] = _unescape(top).rstrip("/")
    return mounts


def _unescape(field: str) -> str:
    first, *rest = field.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)


def cpu_quota(root: str = "") -> float | None:
    """The CPUs that the tightest quota allows, or None if there is no quota."""
    quotas = []
    for group in ancestry("cpu", root):
        files = ["cpu.max"] if group.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = [word for file in files for word in read_text(f"{group.folder}/{file}").split()]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def default_cpu_count(root: str = "") -> int:
    """The smaller of the affinity mask and the whole CPUs in the quota, and at least 1."""
    count = len(os.sched_getaffinity(0))
    return max(1, min(count, int(cpu_quota(root) or count)))
