"""Refusals name their limit: real ones in subprocesses, the machine's in a fake /proc."""

import errno
import os
import socket
import subprocess
import sys

import pytest

from raylite._base.limits import describe_failure, explain_refusal

PRELUDE = """
import mmap, os, resource, threading
from raylite._base.cgroups import read_fields
from raylite._base.limits import *
status = read_fields("/proc/self/status")
def limit(name, value):
    kind = getattr(resource, "RLIMIT_" + name)
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))
"""
UNPRIVILEGED = "os.getuid() or os.setuid(54321); "
THREAD = "threading.Thread().start()"


def run(code):
    result = subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def os_error(number, *filename):
    return OSError(number, os.strerror(number), *filename)


@pytest.mark.parametrize(
    ("setup", "action", "parts"),
    [
        ("limit('NOFILE', 3)", "os.pipe()", ["EMFILE", "its 3 file descriptors", "ulimit -n"]),
        ("limit('AS', 1 << 28)", "bytearray(1 << 29)", ["256.0 MiB (RLIMIT_AS)", "ulimit -v"]),
        ("limit('AS', 1 << 28)", "mmap.mmap(-1, 1 << 29)", ["ENOMEM", "RLIMIT_AS", "is in use"]),
        ("limit('AS', 1 << 28); limit('NOFILE', 3)", "bytearray(1 << 29)", ["RLIMIT_AS"]),
        ("limit('AS', 1 << 30); limit('DATA', 1 << 27)", "bytearray(1 << 28)", ["ulimit -d"]),
        (
            "threading.stack_size(1 << 24); limit('AS', status['VmSize'] + (1 << 22))",
            THREAD,
            ["stack does not fit", "RLIMIT_AS"],
        ),
        (UNPRIVILEGED + "limit('NPROC', 1)", "os.fork()", ["EAGAIN", "RLIMIT_NPROC", "ulimit -u"]),
        (UNPRIVILEGED + "limit('NPROC', 1)", THREAD, ["1 processes and threads (RLIMIT_NPROC)"]),
        (
            "limit('FSIZE', 4096); from raylite._base.syscalls import memfd_create",
            "os.ftruncate(memfd_create('x'), 8192)",
            ["EFBIG", "4.0 KiB (RLIMIT_FSIZE)", "ulimit -f"],
        ),
    ],
)
def test_a_real_limit_is_named(setup, action, parts):
    text = run(f"{setup}\ntry: {action}\nexcept Exception as e: print(describe_failure('go', e))")
    for part in ["Could not go: ", *parts]:
        assert part in text


def test_the_descriptor_limit_is_raised_to_the_hard_one():
    code = "limit('NOFILE', 20); raise_descriptor_limit()\n"
    soft, hard = run(code + "print(*resource.getrlimit(resource.RLIMIT_NOFILE))").split()
    assert soft == hard


@pytest.mark.parametrize(
    ("error", "files", "part"),
    [
        (
            os_error(errno.EAGAIN),
            {"loadavg": "0.1 0.1 0.1 2/499 77", "sys/kernel/threads-max": "500"},
            "(kernel.threads-max), and 499 are in use. Raise it with `sysctl -w kernel.threads-max",
        ),
        (os_error(errno.ENFILE), {"sys/fs/file-max": "800"}, "800 open files (fs.file-max)"),
        (os_error(errno.ENFILE), {}, "fs.file-max"),
        (
            os_error(errno.ENOMEM),
            {"sys/vm/max_map_count": "100", "self/maps": "mapping\n" * 100},
            "sysctl -w vm.max_map_count=200",
        ),
        (
            MemoryError(),
            {"sys/vm/overcommit_memory": "2", "meminfo": "CommitLimit: 9 kB\nCommitted_AS: 8 kB"},
            "9.0 KiB (strict overcommit",
        ),
        (MemoryError(), {"sys/vm/overcommit_memory": "0", "meminfo": "MemTotal: 9 kB"}, "and swap"),
        (RuntimeError("can't start new thread"), {}, "No limit visible"),
        (os_error(errno.ENOSPC), {}, "df -h"),
        (os_error(errno.ENOSPC, "/no/such/file"), {}, "The file system of / has"),
        (os_error(errno.EDQUOT), {}, "disk quota"),
    ],
)
def test_a_limit_of_the_machine_is_named(tmp_path, error, files, part):
    for name, content in files.items():
        (tmp_path / "proc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "proc" / name).write_text(content)
    assert part in explain_refusal(error, str(tmp_path))


def test_a_32_bit_address_space_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("raylite._base.machine.IS_32_BIT", True)
    assert "64-bit Python" in explain_refusal(MemoryError(), str(tmp_path))


def test_an_empty_socket_is_not_blamed_on_a_limit():
    left, right = socket.socketpair()
    with left, right, pytest.raises(BlockingIOError) as caught:
        left.recv(1, socket.MSG_DONTWAIT)
    assert explain_refusal(caught.value) is None


def test_other_errors_are_described_without_an_explanation():
    text = describe_failure("read", os_error(errno.ENOENT, "/x"))
    assert text == "Could not read: ENOENT (No such file or directory) on '/x'."
    assert describe_failure("read", OSError("odd")) == "Could not read: OSError (odd)."
    assert describe_failure("read", KeyboardInterrupt()) == "Could not read: KeyboardInterrupt."
