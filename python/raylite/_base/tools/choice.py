"""Which tool the user has asked for, and the words that go before a command to run it there."""

from __future__ import annotations

import os
import shlex
import shutil
from typing import NamedTuple

GDB_SCRIPT = os.path.abspath(f"{__file__}/../../../_ops/debug/gdb_script.py")
SUFFIXES = "GDB", "WRAP", "PRINT_COMMAND"

_PACKAGES = {"gdb": "gdb", "valgrind": "valgrind", "strace": "strace", "perf": "linux-perf"}
_OFF, _ON = ("", "0", "false"), ("1", "true")


class Tool(NamedTuple):
    prefix: list[str]  # Empty if the command is only to be printed.
    is_printed: bool


def choose(
    gdb: str | None, wrap: str | None, is_printed: bool, names: tuple[str, ...]
) -> Tool | None:
    """`gdb` is None, or more options for gdb. `names` are what the user calls `gdb` and `wrap`."""
    if gdb is not None and wrap is not None:
        raise ValueError(f"{names[0]} and {names[1]} both name a tool. Keep one.")
    prefix = []
    if gdb is not None:
        options = split(names[0], gdb) if gdb else []
        if options and not options[0].startswith("-"):
            raise ValueError(
                f"{names[0]}={gdb!r} is not a list of gdb's options, such as \"-ex 'break abort'\"."
            )
        prefix = [*gdb_command(["gdb"]), *options, "-ex", "run", "-ex", "raylite finish", "--args"]
    elif wrap is not None:
        prefix = split(names[1], wrap)
    if prefix and not is_printed:
        require_program(prefix[0])
    return Tool(prefix, is_printed) if prefix or is_printed else None


def from_environment(role: str) -> Tool | None:
    """`role` is "DAEMON" or "WORKER"."""
    names = tuple(f"RAYLITE_{role}_{suffix}" for suffix in SUFFIXES)
    gdb, wrap, printed = (os.environ.get(name, "") for name in names)
    if printed.lower() not in (*_OFF, *_ON):
        raise ValueError(f"{names[2]}={printed!r} is unclear. Set it to 1 or 0.")
    options = None if gdb.lower() in _OFF else "" if gdb.lower() in _ON else gdb
    return choose(options, wrap or None, printed.lower() in _ON, names)


def gdb_command(program: list[str]) -> list[str]:
    return [*program, "-q", "-x", GDB_SCRIPT]


def split(name: str, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{name}={text!r} is not a shell's command line: {error}.") from None
    if not words:
        raise ValueError(f"{name} is empty. Give a command, such as 'valgrind -q'.")
    return words


def require_program(name: str) -> None:
    if shutil.which(name) is None:
        hint = f" (on Debian: apt install {_PACKAGES[name]})" if name in _PACKAGES else ""
        raise ValueError(f"There is no program {name!r} to run. Install it{hint}, or mend PATH.")
