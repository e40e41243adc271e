"""Copies files to and from a host, over its connection. Nothing is deleted at either end."""

from __future__ import annotations

import os
import posixpath
import shlex
import subprocess

from raylite._ops.launcher.host import Host
from raylite._ops.launcher.ssh import HostFailure

# Not -a: owners mean nothing on another machine, and a folder's mode, copied onto a home, could
# make sshd refuse its keys. -s keeps the host's shell away from the paths.
_FLAGS = "-rlEtzs", "--out-format=%i %n"
_NOT_FOUND = 127


def send(host: Host, source: str, target: str) -> int:
    """Copy by rsync's rules for a trailing slash, and return how many files changed."""
    target = host.resolve(target)
    folder = posixpath.dirname(target.rstrip("/")) or "/"
    host.connection.run(f"make the folder {folder}", f"mkdir -p {shlex.quote(folder)}")
    return _copy(host, os.path.join(os.getcwd(), source), _remote(host, target))


def fetch(host: Host, source: str, target: str) -> int:
    target = os.path.join(os.getcwd(), target)
    os.makedirs(os.path.dirname(target.rstrip("/")) or "/", exist_ok=True)
    return _copy(host, _remote(host, host.resolve(source)), target)


def copy_mounts(host: Host, is_down: bool = False) -> int:
    count = 0
    for there, here in host.cluster.mounts.items():
        if os.path.isdir(here):
            there, here = f"{there.rstrip('/')}/", f"{here}/"
        else:
            there += os.path.basename(here) if there.endswith("/") else ""
            here = os.path.realpath(here)  # A link would lead nowhere on the host.
        count += fetch(host, there, here) if is_down else send(host, here, there)
    return count


def _remote(host: Host, path: str) -> str:
    address = host.connection.address
    return f"[{address}]:{path}" if ":" in address else f"{address}:{path}"


def _copy(host: Host, source: str, target: str) -> int:
    shell = shlex.join([*host.connection.client, "-T"])
    done = subprocess.run(
        ["rsync", *_FLAGS, *host.cluster.rsync_options, "--rsh", shell, "--", source, target],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace")
        host.connection.check_is_alive(255)
        is_missing = done.returncode == _NOT_FOUND or "rsync: command not found" in said
        hint = " Install rsync on the host." * is_missing
        raise HostFailure(f"Cannot copy {source} to {target}.{hint}", said)
    return sum(line[1:2] in (b"f", b"L") for line in done.stdout.splitlines())
