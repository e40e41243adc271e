"""Starts a daemon from a driver or from the command line, and waits for it to come and go."""

from __future__ import annotations

import os
import select
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from raylite import _control, exceptions
from raylite._system.exits import kill_group, open_pidfd
from raylite._system.gpus import visible_gpu_ids
from raylite._system.limits import describe_failure
from raylite._system.logfile import log_tail
from raylite._system.sessions import Session, create_session, temp_root

_PATIENCE_S = 10.0
_START_S = 120.0
_EXIT_S = 10.0


def start_daemon(
    options: dict[str, Any], is_standalone: bool
) -> tuple[int, socket.socket, Session]:
    """Start a daemon for `init`'s checked options. The socket is its first client's.

    A standalone daemon outlives that client, and `init()` with no address attaches to it.
    """
    config = _config(options, is_standalone)
    session = create_session(temp_root(options.get("_temp_dir")))
    if options.get("object_spilling_directory"):
        try:
            session.spill_to(os.fspath(options["object_spilling_directory"]))
        except OSError as error:
            text = describe_failure("use object_spilling_directory", error)
            raise exceptions.RaySystemError(f"{text} Give a folder that can be written.") from None
    if is_standalone:
        os.close(os.open(_standalone_mark(session), os.O_WRONLY | os.O_CREAT, 0o600))
    log_fd = os.open(session.daemon_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        ours, theirs = _control.socket_pair()
        with theirs:
            try:
                _control.send(ours, ("config", session.path, config))
                pid = _control.spawn("raylite._node.daemon", theirs, log_fd, os.environ)
            except BaseException:
                ours.close()
                raise
    finally:
        os.close(log_fd)
    return pid, ours, session


def await_welcome(sock: socket.socket, session: Session) -> tuple[dict[str, Any], list[int]]:
    log = session.daemon_log
    if not _is_readable(sock.fileno(), _PATIENCE_S):
        print(f"(raylite) Still waiting for the daemon. Its log is {log}.", file=sys.stderr)
        if not _is_readable(sock.fileno(), _START_S - _PATIENCE_S):
            raise exceptions.RaySystemError(
                f"The raylite daemon did not answer in {_START_S:.0f} s. It may be stopped, or "
                f"short of CPU or memory. Its log is {log}.{log_tail(log)}"
            )
    message, fds = _control.receive(sock)
    if not message:
        raise exceptions.RaySystemError(
            f"The raylite daemon ended before it answered. Its log is {log}.{log_tail(log)}"
        )
    if message[0] == "refused":
        raise exceptions.RaySystemError(message[1])
    return message[1], fds


def await_exit(pid: int, session: Session) -> None:
    """Reap a daemon that we started and whose socket we have closed. Kill it if it lingers."""
    deadline = time.monotonic() + _EXIT_S
    pidfd = open_pidfd(pid)
    try:
        with suppress(ChildProcessError):  # The program reaps its children itself.
            while not os.waitpid(pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    kill_group(pid)
                if pidfd is None:
                    time.sleep(0.005)
                else:
                    _is_readable(pidfd, 0.5)
    finally:
        if pidfd is not None:
            os.close(pidfd)
    session.remove_spill()


def is_standalone(session: Session) -> bool:
    return os.path.exists(_standalone_mark(session))


def _standalone_mark(session: Session) -> str:
    return f"{session.path}/standalone"


def _is_readable(fd: int, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))


def _config(options: dict[str, Any], is_standalone: bool) -> dict[str, Any]:
    def count(name: str) -> int | None:
        return None if options.get(name) is None else int(options[name])

    visible, gpu_count = visible_gpu_ids(), count("num_gpus")
    if visible is not None and gpu_count is not None and gpu_count > len(visible):
        raise ValueError(
            f"num_gpus={gpu_count}, but CUDA_VISIBLE_DEVICES lists only {len(visible)}: "
            f"{visible}. Lower the one or extend the other."
        )
    ip = str(options.get("_node_ip_address") or "127.0.0.1")
    return {
        "cpu_count": count("num_cpus"),
        "gpu_count": gpu_count,
        "memory_bytes": count("_memory"),
        "store_bytes": count("object_store_memory"),
        "resources": {str(k): float(v) for k, v in (options.get("resources") or {}).items()},
        "labels": {str(k): str(v) for k, v in (options.get("labels") or {}).items()},
        "ip": ip,
        "name": str(options.get("_node_name") or ip),
        "memory_threshold": _memory_threshold(),
        "is_standalone": is_standalone,
        "uses_numpy": is_standalone or "numpy" in sys.modules,
    }


def _memory_threshold() -> float:
    for name in ("RAYLITE_MEMORY_USAGE_THRESHOLD", "RAY_memory_usage_threshold"):
        if name in os.environ:
            with suppress(ValueError):
                if 0 < (threshold := float(os.environ[name])) <= 1:
                    return threshold
            raise ValueError(
                f"{name}={os.environ[name]!r} is not a fraction. Give a number above 0 and up "
                "to 1, such as 0.9; 1 turns the memory monitor off."
            )
    return 0.95
