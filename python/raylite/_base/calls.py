"""Adds the name and arguments of a failed system call to its error, and offers a remedy.

The call is added to the error's `strerror`, as the compiled core does: "Bad file descriptor in
ftruncate(7, 4096)". `limits.describe_failure` then writes the full message.
"""

from __future__ import annotations

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import ParamSpec, TypeVar

    _P = ParamSpec("_P")
    _T = TypeVar("_T")

_FILTER = "a seccomp filter, such as Docker's profile or systemd's SystemCallFilter=,"
_REMEDIES = {
    errno.ENOSYS: f"Use Linux 4.4 or later, and check that {_FILTER} allows the call.",
    errno.EPERM: f"Check that {_FILTER} allows the call, and that SELinux and AppArmor do.",
    errno.EACCES: "Check the owner and mode of the file and its folders, and SELinux or AppArmor.",
    errno.EROFS: "Use a folder that can be written: RAYLITE_TMPDIR moves raylite's own files.",
    errno.ENOENT: "Check that the path exists, and that nothing cleans its folder.",
    errno.ENOTDIR: "Give a path that leads through folders alone.",
    errno.EIO: "Look for a failing disk or SD card in `dmesg`, and use another.",
    errno.EOPNOTSUPP: "Use a folder on a local file system, or a newer kernel.",
    errno.ENODEV: "Use a folder on a local file system, which can map its files.",
    errno.ENOLCK: "Set RAYLITE_TMPDIR to a folder on a local file system, which has locks.",
    errno.E2BIG: (
        "Linux allows a process 128 KiB for one environment variable, and a quarter of `ulimit -s` "
        "for all. Shorten the env_vars of the runtime_env, and send large data in a file or object."
    ),
    errno.EAGAIN: "Try again, and check `ulimit -u` and any limit set outside a container.",
}
_OTHER_REMEDY = (
    "The call's page in `man 2` lists the causes. If none fits this machine, report it as a bug "
    "in raylite, with the output of `uname -a`."
)


def call(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call a function of `os`, or a socket's method, and name it in the error if it fails."""
    try:
        return function(*args, **kwargs)
    except OSError as error:
        owner = getattr(function, "__self__", None)
        fd = [owner.fileno()] if owner is not None and hasattr(owner, "fileno") else []
        name_call(error, function.__name__, *fd, *args, *kwargs.values())
        raise


def name_call(error: OSError, name: str, *arguments: object) -> None:
    if error.errno and error.strerror:
        error.strerror += f" in {name}({', '.join(map(_show, arguments))})"


def failed_call(error: OSError) -> str | None:
    """Return `strerror` with the call: as it was named, or else as the source spells it."""
    reason = os.strerror(error.errno or 0)
    if error.strerror != reason:
        return error.strerror if f"{error.strerror}".startswith(f"{reason} in ") else None
    entry = error.__traceback__
    if entry is None:
        return None
    while entry.tb_next is not None:
        entry = entry.tb_next
    try:
        with open(entry.tb_frame.f_code.co_filename, errors="replace") as file:
            line = file.readlines()[entry.tb_lineno - 1].strip()
    except (OSError, IndexError, MemoryError):
        return None
    return None if line.startswith("raise") else f"{reason} in `{line}`"


def remedy(error: OSError) -> str:
    """Return advice for a failure that no limit explains."""
    return _REMEDIES.get(error.errno or 0, _OTHER_REMEDY)


def _show(argument: object) -> str:
    """Data is never shown, since it may be large or hold a token."""
    if isinstance(argument, (bytes, bytearray, memoryview)):
        return f"<{len(argument)} bytes>"
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(map(_show, argument))}]"
    if isinstance(argument, int) and hasattr(argument, "name"):
        return str(argument.name)
    return repr(argument) if isinstance(argument, (int, str)) else "..."
