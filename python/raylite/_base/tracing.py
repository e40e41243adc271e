"""Who traces a process, and whether this one may."""

from __future__ import annotations

import os

PTRACE_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"

_WITH_SUDO = "Pass --debugger 'sudo gdb', or run `sudo sysctl kernel.yama.ptrace_scope=0`."
_SCOPES = {
    "1": "which admits only a debugger that the daemon has named, and it has named none. "
    + _WITH_SUDO,
    "2": f"which admits only debuggers that have CAP_SYS_PTRACE. {_WITH_SUDO}",
    "3": "which admits no debugger until the machine restarts. `kill -QUIT` makes a daemon log "
    "its stacks and dump core.",
}


def tracer_of(pid: int) -> int:
    """Return the pid of the debugger that is attached, or 0."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            return int(file.read().rpartition(b"\nTracerPid:")[2].split()[0])
    except (OSError, ValueError, IndexError):
        return 0


def describe_refusal(pid: int) -> str | None:
    """Say why this process cannot attach to a daemon, if it cannot."""
    if tracer := tracer_of(pid):
        return f"Process {tracer} is attached to it already. Use that debugger, or quit it."
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))  # The kernel checks as for ptrace.
    except PermissionError:
        try:
            with open(PTRACE_SCOPE) as file:
                scope = file.read().strip()
        except OSError:
            scope = "0"
        if scope in _SCOPES:
            return f"Yama's kernel.yama.ptrace_scope is {scope}, {_SCOPES[scope]}"
        return (
            "The kernel refuses, and Yama's kernel.yama.ptrace_scope is not the cause. The daemon "
            "may have privileges that this command lacks, or SELinux or AppArmor may forbid it. "
            "Pass --debugger 'sudo gdb'; give a container --cap-add=SYS_PTRACE."
        )
    except OSError as error:
        return f"It has ended ({error.strerror})."
    return None
