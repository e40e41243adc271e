"""Turns the kernel's refusals into sentences that name the limit and how to raise it.

An errno does not say which of several limits refused, so each is measured and the one with the
least room is named. This runs when resources have run out: it imports nothing late, and says
less when it cannot open a file.
"""

import errno
import os
import resource
from typing import NamedTuple

from raylite._base import calls, machine
from raylite._base.cgroups import ancestry, process_ids, read_fields, read_int, read_text
from raylite._base.memory import format_bytes

_MIB = 1 << 20

# How messages name the process that hit a limit. The daemon's errors are read in other processes.
process_name = "This process"


class _Limit(NamedTuple):
    value: int
    used: int
    fact: str
    remedy: str
    is_chosen: bool = True  # The limit was configured, and is not the machine's capacity.

    def room(self) -> int:
        return self.value - self.used

    @property
    def explanation(self) -> str:
        return f"{self.fact} {self.remedy}"

    def nearly_reached(self) -> bool:
        # Allow a margin: some threads that were counted at the refusal may have ended since.
        return self.room() <= max(2, self.value // 20)


def describe_failure(action: str, error: BaseException) -> str:
    """Say "Could not <action>", with the error, the call that failed, and the limit or remedy."""
    advice = explain_refusal(error)
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        call = calls.failed_call(error)
        reason = call or error.strerror or os.strerror(error.errno)
        cause = f"{errno.errorcode[error.errno]} ({reason})"
        if error.filename is not None and repr(error.filename) not in cause:
            cause += f" on {error.filename!r}"
        advice = advice or (call and calls.remedy(error))
    else:
        cause = type(error).__name__ + (f" ({error})" if str(error) else "")
    return f"Could not {action}: {cause}. {advice or ''}".rstrip()


def describe_unmappable(size: int, error: OSError) -> str:
    action = f"map an object of {size} bytes"
    if error.errno != errno.ENOMEM or not machine.IS_32_BIT or _soft_limit(resource.RLIMIT_AS):
        return describe_failure(action, error)
    return (
        f"Could not {action}: ENOMEM ({error.strerror}). This process is 32-bit: an object must be "
        "under 2 GiB, and fit in one free stretch of an address space of about 3 GiB. Delete the "
        "arrays that it no longer needs, split the object, or use it on a 64-bit node, which "
        f'label_selector={{"{machine.ARCH_LABEL}": "in(x86_64,aarch64)"}} chooses. Nothing is lost.'
    )


def explain_refusal(error: BaseException, root: str = "") -> str | None:
    """Name the limit that caused an error, or return None if none did. Never raises."""
    try:
        if isinstance(error, MemoryError):
            return _explain_memory(root)
        # CPython gives this error no errno and no class of its own, so only its text tells.
        if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
            return _explain_thread(root)
        if isinstance(error, KeyboardInterrupt):  # OpenBLAS raises SIGINT if it gets no thread.
            return _thread_limit_reached(root)
        if isinstance(error, OSError):
            return _explain_errno(error, root)
    except Exception:  # Even a MemoryError here must not hide the error being explained.
        pass
    return None


def process_limit_reached(root: str = "") -> str | None:
    """Name the limit on processes and threads that is nearly reached now, if one is."""
    try:
        reached = [limit for limit in process_limits(root) if limit.nearly_reached()]
        return min(reached, key=_Limit.room).explanation if reached else None
    except Exception:
        return None


def fit_file_size(size: int) -> int:
    """Return `size`, or less if RLIMIT_FSIZE allows no file so large."""
    return min(size, _soft_limit(resource.RLIMIT_FSIZE) or size)


def raise_descriptor_limit() -> None:
    """Raise the soft limit on open files to the hard one, where that is allowed."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (OSError, ValueError):
        return  # If the old limit is ever reached, that error is explained in its turn.


def _explain_errno(error: OSError, root: str) -> str | None:
    match error.errno:
        case errno.EAGAIN:  # A non-blocking socket also gives EAGAIN, so measure first.
            return process_limit_reached(root)
        case errno.EMFILE:
            return _explain_descriptors()
        case errno.ENFILE:
            return _explain_file_table(root)
        case errno.ENOMEM:
            return _explain_memory(root)
        case errno.EFBIG:
            return _explain_file_size()
        case errno.ENOSPC:
            return _explain_space(error.filename)
        case errno.EDQUOT:
            return (
                "This user's disk quota is used up (`quota -s` shows it). Remove files, use a "
                "folder on another file system, or raise the quota with `edquota`."
            )
    return None


def _soft_limit(kind: int) -> int | None:
    soft = resource.getrlimit(kind)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _ulimit(kind: int, flag: str, unit_setting: str) -> str:
    """The remedy for a resource limit. Only root can pass the hard limit."""
    soft, hard = resource.getrlimit(kind)
    if hard == resource.RLIM_INFINITY:
        return f"Raise it with `ulimit -{flag} unlimited` or systemd's {unit_setting}=."
    if soft < hard:
        return f"Raise it with `ulimit -{flag} $(ulimit -H{flag})` or systemd's {unit_setting}=."
    return (
        f"That is the hard limit, so raise it as root with `ulimit -{flag}`, in "
        f"/etc/security/limits.conf or with systemd's {unit_setting}=."
    )


def _sysctl(name: str, value: int) -> str:
    return f"Raise it with `sysctl -w {name}={2 * value}`."


def process_limits(root: str) -> list[_Limit]:
    limits = []

    def add(scope: str, setting: str, value: int, used: int, remedy: str) -> None:
        use = f", and {used} are in use" if used else ""
        fact = f"{scope} may have {value} processes and threads ({setting}){use}."
        limits.append(_Limit(value, used, fact, remedy))

    for group in ancestry("pids", root):
        path = f"{group.folder}/pids.max"
        if (value := read_int(path)) is not None:
            used = read_int(f"{group.folder}/pids.current") or 0
            remedy = (
                f"Raise it with `echo {max(2 * value, 1024)} > {path}`, systemd's TasksMax= or "
                "`docker run --pids-limit`."
            )
            add(f"The cgroup {group.name}", "pids.max", value, used, remedy)

    # The fourth field of loadavg is "runnable/all", and counts threads.
    on_machine = int(read_text(f"{root}/proc/loadavg").partition("/")[2].partition(" ")[0] or 0)
    for name in ("threads-max", "pid_max"):
        if value := read_int(f"{root}/proc/sys/kernel/{name}"):
            setting = f"kernel.{name}"
            add("This machine", setting, value, on_machine, _sysctl(setting, value))

    value = _soft_limit(resource.RLIMIT_NPROC)
    if value is not None and not _is_real_root(root):
        # Counting reads every process's status, so skip it where it cannot matter.
        used = 0 if 0 < on_machine < value // 2 else _user_threads(root)
        remedy = _ulimit(resource.RLIMIT_NPROC, "u", "LimitNPROC")
        add(f"User {os.getuid()}", "RLIMIT_NPROC", value, used, remedy)
    return limits


def _is_real_root(root: str) -> bool:
    """RLIMIT_NPROC spares the machine's root, but not that of a user namespace."""
    mapping = read_text(f"{root}/proc/self/uid_map").split()
    return os.getuid() == 0 and mapping[:2] in ([], ["0", "0"])


def _user_threads(root: str) -> int:
    statuses = (read_fields(f"{root}/proc/{pid}/status") for pid in process_ids(root))
    return sum(status.get("Threads", 1) for status in statuses if status.get("Uid") == os.getuid())


def memory_limits(root: str) -> list[_Limit]:
    """Limits that refuse a mapping. A cgroup's limit is not one: it kills instead."""
    limits = []

    def add(
        subject: str, setting: str, value: int, used: int, remedy: str, is_chosen: bool = True
    ) -> None:
        use = f", and {format_bytes(used)} is in use" if used else ""
        fact = f"{subject} is limited to {format_bytes(value)} ({setting}){use}."
        limits.append(_Limit(value, used, fact, remedy, is_chosen))

    status = read_fields(f"{root}/proc/self/status")
    mapped, data = status.get("VmSize", 0), status.get("VmData", 0)
    if (value := _soft_limit(resource.RLIMIT_AS)) is not None:
        remedy = _ulimit(resource.RLIMIT_AS, "v", "LimitAS")
        add(f"{process_name}'s address space", "RLIMIT_AS", value, mapped, remedy)
    if (value := _soft_limit(resource.RLIMIT_DATA)) is not None:
        remedy = _ulimit(resource.RLIMIT_DATA, "d", "LimitDATA")
        add(f"{process_name}'s private memory", "RLIMIT_DATA", value, data, remedy)
    if machine.IS_32_BIT:
        remedy = "Hold less in each process, or use a 64-bit Python."
        subject = f"{process_name}'s address space"
        add(subject, "32-bit, approximately", 3072 * _MIB, mapped, remedy, is_chosen=False)

    info = read_fields(f"{root}/proc/meminfo")
    mode = read_int(f"{root}/proc/sys/vm/overcommit_memory")
    if mode == 2 and "CommitLimit" in info:
        setting = "strict overcommit, vm.overcommit_memory=2"
        remedy = "Add swap, or lift it with `sysctl -w vm.overcommit_memory=0`."
        add("Committed memory", setting, info["CommitLimit"], info.get("Committed_AS", 0), remedy)
    elif mode == 0 and "MemTotal" in info:
        total = info["MemTotal"] + info.get("SwapTotal", 0)
        remedy = "Ask for less at once, add swap, or run `sysctl -w vm.overcommit_memory=1`."
        add("One allocation", "this machine's memory and swap", total, 0, remedy, is_chosen=False)
    return limits


def _mapping_limit_reached(root: str) -> str | None:
    value = read_int(f"{root}/proc/sys/vm/max_map_count")
    try:
        # Line by line, since a buffer for the whole file would need a mapping of its own.
        with open(f"{root}/proc/self/maps", "rb") as maps:
            used = sum(1 for _ in maps)
    except OSError:
        return None
    if value is None or not _Limit(value, used, "", "").nearly_reached():
        return None
    return (
        f"A process may have {value} memory mappings (vm.max_map_count), and this one has {used}. "
        + _sysctl("vm.max_map_count", value)
    )


def _explain_memory(root: str) -> str:
    if explanation := _mapping_limit_reached(root):
        return explanation
    if limits := memory_limits(root):
        return min(limits, key=_Limit.room).explanation
    return "No limit on memory was found, so the request itself was probably too large."


def _thread_limit_reached(root: str) -> str | None:
    if explanation := process_limit_reached(root) or _mapping_limit_reached(root):
        return explanation
    stack_bytes = _soft_limit(resource.RLIMIT_STACK) or 8 * _MIB
    memory = min(memory_limits(root), key=_Limit.room, default=None)
    if memory and memory.room() < stack_bytes + 64 * _MIB:  # glibc may add a 64 MiB arena.
        first, rest = memory.explanation[0], memory.explanation[1:]
        return f"A thread's stack does not fit: {first.lower()}{rest}"
    return None


def _explain_thread(root: str) -> str:
    return _thread_limit_reached(root) or (
        "No limit visible from here is reached now. Check `ulimit -u`, `ulimit -v` and any limit "
        "set outside a container (systemd's TasksMax=, `docker run --pids-limit`)."
    )


def _explain_descriptors() -> str:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    remedy = _ulimit(resource.RLIMIT_NOFILE, "n", "LimitNOFILE")
    return f"{process_name} has used all of its {soft} file descriptors (RLIMIT_NOFILE). {remedy}"


def _explain_file_table(root: str) -> str:
    value = read_int(f"{root}/proc/sys/fs/file-max")
    if value is None:
        return "This machine has too many open files. Raise the limit with `sysctl -w fs.file-max`."
    remedy = _sysctl("fs.file-max", value)
    return f"This machine has used all of its {value} open files (fs.file-max). {remedy}"


def file_size_limit() -> _Limit | None:
    value = _soft_limit(resource.RLIMIT_FSIZE)
    if value is None:
        return None
    fact = f"Files, shared memory included, are limited to {format_bytes(value)} (RLIMIT_FSIZE)."
    return _Limit(value, 0, fact, _ulimit(resource.RLIMIT_FSIZE, "f", "LimitFSIZE"))


def _explain_file_size() -> str:
    if limit := file_size_limit():
        return limit.explanation
    return "The file is larger than its file system allows. Use a folder on another one."


def _explain_space(filename: object) -> str:
    remedy = "Free some space, or use a folder on another file system."
    try:
        path = os.path.abspath(os.fsdecode(filename))  # type: ignore[arg-type]
        while not os.path.exists(path):
            path = os.path.dirname(path)
        disk = os.statvfs(path)
    except (OSError, TypeError):  # A failed write names no file.
        return f"The file system is full (`df -h` and `df -i` show which). {remedy}"
    if disk.f_files and not disk.f_favail:
        return f"The file system of {path} has used all of its {disk.f_files} inodes. {remedy}"
    free, total = (format_bytes(n * disk.f_frsize) for n in (disk.f_bavail, disk.f_blocks))
    return f"The file system of {path} has {free} free of {total}. {remedy}"
