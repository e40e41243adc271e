"""Starts a daemon from a driver or from the command line, and waits for it to come and go.

Settings reach the daemon over its socket, so the token and passwords are never in its argv.
"""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raylite import exceptions
from raylite._base.daemon_exit import child_exit_code, describe_daemon_exit, record_oom_kills
from raylite._base.exits import kill_group, open_pidfd, process_state
from raylite._base.gpus import visible_gpu_ids
from raylite._base.limits import describe_failure
from raylite._base.logfile import log_tail
from raylite._base.memory import MemoryGauge
from raylite._base.notices import say
from raylite._base.sessions import Session, create_session, live_sessions, temp_root
from raylite._base.validators import require, show
from raylite._core.node.syscalls import await_readable
from raylite._core.serialization.decoder import decode_plain
from raylite._protocol import control

NODE_TIMEOUT_S = 8.0
# Set by `raylite up`, so that a cluster's `stop` ends no node but its own.
OWNER_VARIABLE = "_RAYLITE_NODE_OWNER"

_PATIENCE_S = 10.0
_START_S = 120.0
_EXIT_S = 10.0
_LONGEST_HISTORY = 10_000_000

_own_roots: set[str] = set()  # Where this process has started nodes, and so looks for them.


def head_settings(
    root: str,
    *,
    port: int,
    tls: bool | None = None,
    redis: str | None = None,
    state_dir: str | None = None,
    token_file: str | None = None,
    node_timeout: float | None = None,
) -> tuple[dict[str, Any], str | None]:
    """Return the `cluster` of `start_daemon` for a head, and the token's file if it has one."""
    from raylite._base.state import journal_folder
    from raylite._base.tokens import head_token

    settings = _settings("head", None, port, tls, node_timeout)
    settings["redis"] = str(redis) if redis else None
    if state_dir:
        settings["state_folder"] = os.path.abspath(state_dir)
    elif port and not redis:
        settings["state_folder"] = journal_folder(root, port)
    settings["token"], settings["token_file"] = head_token(root, token_file)
    return settings, settings["token_file"]


def join_settings(
    root: str,
    role: str,
    head: tuple[str, int],
    *,
    port: int = 0,
    tls: bool | None = None,
    token_file: str | None = None,
) -> dict[str, Any]:
    """Return the `cluster` of `start_daemon` for a "node", or for the daemon of a "driver"."""
    from raylite._base.tokens import join_token, join_token_file

    settings = _settings(role, head, port, tls, None)
    settings["token"] = join_token(root, token_file)
    settings["token_file"] = join_token_file(root, token_file)
    return settings


def uses_tls(choice: bool | None) -> bool:
    """Links are encrypted unless the caller's choice, or else $RAYLITE_TLS, turns that off."""
    value = os.environ.get("RAYLITE_TLS", "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise ValueError(f"RAYLITE_TLS={value!r} is unclear. Set it to 1 to encrypt links, or 0.")
    if choice is None:
        return value.lower() not in ("0", "false")
    if not choice and value.lower() in ("1", "true"):
        raise ValueError(
            f"RAYLITE_TLS={value} insists on TLS, and --no-tls or tls=False turns it off. Leave "
            "one of them out."
        )
    return bool(choice)


def check_port(port: int) -> int:
    require("A port", port, (int,), "an integer")
    if not 0 <= port < 65536:
        raise ValueError(f"A port must be from 1 to 65535, or 0 for any free one, not {port}.")
    return int(port)


def start_node(
    options: dict[str, Any], cluster: dict[str, Any], ends_with_us: bool = False
) -> tuple[int, Session, dict[str, Any]]:
    """Start a standalone daemon, and return its pid, session and welcome once it has joined."""
    pid, sock, session = start_daemon(options, True, cluster, ends_with_us)
    try:
        with sock:
            welcome, fds = await_welcome(sock, session, cluster["role"] != "head", pid)
            control.close_all(fds)
    except BaseException:
        kill_group(pid)
        await_exit(pid, session)
        raise
    _own_roots.add(os.path.dirname(session.path))
    return pid, session, welcome


def start_daemon(
    options: dict[str, Any],
    is_standalone: bool,
    cluster: dict[str, Any] | None = None,
    ends_with_us: bool = False,
) -> tuple[int, socket.socket, Session]:
    """Start a daemon for `init`'s checked options. The socket is its first client's.

    A standalone daemon outlives that client, and `init()` with no address attaches to it. With no
    `cluster`, it is a local session, which opens no TCP port.
    """
    session, config = prepare_daemon(options, is_standalone, cluster)
    if ends_with_us:
        config["parent_pid"] = os.getpid()
    log_fd = os.open(session.daemon_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        ours, theirs = control.socket_pair()
        with theirs:
            try:
                control.send(ours, ("config", session.path, config))
                pid = control.spawn("raylite._daemon.main", theirs, log_fd, os.environ)
            except BaseException:
                ours.close()
                raise
    finally:
        os.close(log_fd)
    return pid, ours, session


def prepare_daemon(
    options: dict[str, Any], is_standalone: bool, cluster: dict[str, Any] | None
) -> tuple[Session, dict[str, Any]]:
    """Make a daemon's session, and return that and its settings."""
    config = _config(options, is_standalone, cluster)
    config["parent_pid"] = None
    session = create_session(temp_root(options.get("_temp_dir")))
    if cluster is not None and cluster["role"] == "head":
        # Pruning removes only sessions' folders, so the state of a fixed port outlives them.
        folder = cluster["state_folder"] or f"{session.path}/head"
        os.makedirs(folder, 0o700, exist_ok=True)
        config["cluster"] = {**cluster, "state_folder": folder}
    if options.get("object_spilling_directory"):
        try:
            session.spill_to(os.fspath(options["object_spilling_directory"]))
        except OSError as error:
            text = describe_failure("use object_spilling_directory", error)
            raise exceptions.RaySystemError(f"{text} Give a folder that can be written.") from None
    if is_standalone:
        with open(session.standalone_mark, "wb") as mark:
            mark.write(os.fsencode(os.environ.pop(OWNER_VARIABLE, "")))  # Not for the workers.
    gauge = MemoryGauge()  # The daemon inherits our cgroups, and may be killed while it starts.
    record_oom_kills(session, gauge, gauge.oom_kills())
    return session, config


def await_welcome(
    sock: socket.socket, session: Session, is_joining: bool = False, own_pid: int | None = None
) -> tuple[dict[str, Any], list[int]]:
    """`own_pid` is the daemon's, if this process started it."""
    log = session.daemon_log
    if not await_readable(sock.fileno(), _PATIENCE_S):
        say(f"Still waiting for the daemon. Its log is {log}.")
        if not await_readable(sock.fileno(), _START_S - _PATIENCE_S):
            raise exceptions.RaySystemError(
                f"The raylite daemon did not answer in {_START_S:.0f} s. It may be stopped, or "
                f"short of CPU or memory. Its log is {log}.{log_tail(log)}"
            )
    message, fds = control.receive(sock)
    if not message:
        how = describe_daemon_exit(session, child_exit_code(own_pid))
        raise exceptions.RaySystemError(
            f"Before it answered, the raylite daemon {how}. Its log is {log}.{log_tail(log)}"
        )
    if message[0] == "refused":
        raise (ConnectionError if is_joining else exceptions.RaySystemError)(message[1])
    return message[1], fds


def expect_answer(
    sock: socket.socket, session: Session, timeout_s: float, own_pid: int | None
) -> None:
    """Give up sooner than `await_welcome`. `own_pid` is that of a daemon started for a visit."""
    if own_pid is not None:
        timeout_s = max(timeout_s, _PATIENCE_S)  # It has to start, and its own errors say more.
    if await_readable(sock.fileno(), timeout_s):
        return
    if own_pid is not None:
        kill_group(own_pid)
        raise TimeoutError(
            f"The head did not admit this machine in {timeout_s:g} s. It may be stopped, "
            "overloaded or cut off."
        )
    pid, _ = control.peer_of(sock)
    raise TimeoutError(f"{describe_silence(pid, timeout_s)} Its log is {session.daemon_log}.")


def describe_silence(pid: int, timeout_s: float) -> str:
    """Say why a daemon on this machine does not answer, as far as the kernel knows."""
    causes = {
        "stopped": f"It is stopped, by a signal or a debugger. `kill -CONT {pid}` resumes it.",
        "waiting for I/O": "It waits for a disk: the machine may be swapping.",
        "running": "It is busy, or short of CPU. Try a longer timeout.",
    }
    cause = causes.get(process_state(pid), "It may be frozen, or short of CPU or memory.")
    return f"The raylite daemon (pid {pid}) did not answer in {timeout_s:g} s. {cause}"


def await_exit(pid: int, session: Session, is_at_work: Callable[[], bool] = bool) -> None:
    """Reap a daemon that we started and whose socket we have closed. Kill it if it lingers.

    `is_at_work` says whether the daemon has shown a sign of life since it was last called.
    """
    deadline = time.monotonic() + _EXIT_S
    pidfd = open_pidfd(pid)
    try:
        with suppress(ChildProcessError):  # The program reaps its children itself.
            while not os.waitpid(pid, os.WNOHANG)[0]:
                if is_at_work():
                    deadline = time.monotonic() + _EXIT_S
                elif time.monotonic() > deadline:
                    kill_group(pid)
                if pidfd is None:
                    time.sleep(0.005)
                else:
                    await_readable(pidfd, 0.5)
    finally:
        if pidfd is not None:
            os.close(pidfd)
    session.remove_spill()


def standalone_sessions(root: str) -> list[Session]:
    """Return this user's live nodes that run by themselves: heads first, then the newest."""
    found = [each for each in live_sessions(root) if os.path.exists(each.standalone_mark)]
    ranks = {"head": 0, "node": 1, None: 2}  # One that is still joining may yet fail.
    return sorted(found, key=lambda session: ranks[node_record(session).get("role")])


def owner_of(session: Session) -> str:
    """Return what OWNER_VARIABLE held when a standalone node was started."""
    with suppress(FileNotFoundError), open(session.standalone_mark, "rb") as mark:
        return os.fsdecode(mark.read())
    return ""


def node_record(session: Session) -> dict[str, Any]:
    """Return what a head or node has written about itself, or nothing if it has not joined."""
    try:
        with open(f"{session.path}/node", "rb") as file:
            record = decode_plain(file.read())
    except Exception:  # Missing, or half written.
        return {}
    return record if isinstance(record, dict) else {}


def local_node(root: str, head: tuple[str, int]) -> Session | None:
    """Return this user's live node of the cluster with that head, preferring the head itself."""
    roots = [root, *sorted(_own_roots - {root})]
    records = [(each, node_record(each)) for root in roots for each in standalone_sessions(root)]
    matches = [
        (_head_of(record) != head, record["role"] != "head", index)
        for index, (_, record) in enumerate(records)
        if record and _is_same_head(head, _head_of(record))
    ]
    return records[min(matches)[-1]][0] if matches else None


def known_head(root: str, head: tuple[str, int]) -> tuple[str, int]:
    """Return the address by which this machine's nodes know that head, or else the one given.

    A node that joined through "localhost" would tell the others to find it on their own loopback.
    """
    session = local_node(root, head)
    record = {} if session is None else node_record(session)
    return _head_of(record) if record else head


def local_head(root: str) -> tuple[str, int]:
    """Return the head of the cluster that "auto" stands for."""
    for session in standalone_sessions(root):
        if record := node_record(session):
            return _head_of(record)
    raise ConnectionError(
        f"No raylite node of this user is running in {root}. Give the head's HOST:PORT."
    )


def _head_of(record: dict[str, Any]) -> tuple[str, int]:
    host, port = record["head"] or (record["ip"], record["port"])
    return host, port


def _is_same_head(one: tuple[str, int], other: tuple[str, int]) -> bool:
    from raylite._base.addresses import is_local

    if one[1] != other[1]:
        return False
    if one[0] == other[0] or _addresses(one[0]) & _addresses(other[0]):
        return True
    return is_local(one[0]) and is_local(other[0])


def _addresses(host: str) -> set[object]:
    try:
        return {entry[4][0] for entry in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)}
    except (OSError, ValueError):
        return set()


def _settings(
    role: str, head: tuple[str, int] | None, port: int, tls: bool | None, node_timeout: float | None
) -> dict[str, Any]:
    timeout_s = NODE_TIMEOUT_S if node_timeout is None else node_timeout
    require("The node timeout", timeout_s, (int, float), "a number of seconds")
    if not 0 < timeout_s < float("inf"):
        raise ValueError(f"The node timeout must be finite and above 0, not {show(timeout_s)}.")
    return {
        "role": role,
        "head": head,
        "port": check_port(port),
        "tls": uses_tls(tls),
        "redis": None,
        "state_folder": None,
        "node_timeout_s": float(timeout_s),
    }


def _config(
    options: dict[str, Any], is_standalone: bool, cluster: dict[str, Any] | None
) -> dict[str, Any]:
    if cluster is not None and cluster["role"] == "driver":
        options = {**options, "num_cpus": 0, "num_gpus": 0, "_memory": 0}

    def count(name: str) -> int | None:
        return None if options.get(name) is None else int(options[name])

    visible, gpu_count = visible_gpu_ids(), count("num_gpus")
    if visible is not None and gpu_count is not None and gpu_count > len(visible):
        raise ValueError(
            f"num_gpus={gpu_count}, but CUDA_VISIBLE_DEVICES lists only {len(visible)}: "
            f"{visible}. Lower the one or extend the other."
        )
    ip = options.get("_node_ip_address")
    if ip in (None, "0.0.0.0", "::"):  # Nobody can dial those; the daemon works its own out.
        ip = "127.0.0.1" if cluster is None else None
    return {
        "cpu_count": count("num_cpus"),
        "gpu_count": gpu_count,
        "memory_bytes": count("_memory"),
        "store_bytes": count("object_store_memory"),
        "resources": {str(k): float(v) for k, v in (options.get("resources") or {}).items()},
        "labels": {str(k): str(v) for k, v in (options.get("labels") or {}).items()},
        "ip": None if ip is None else str(ip),
        "name": str(options.get("_node_name") or ip or socket.gethostname()),
        # In local mode, ending a worker would free nothing.
        "memory_threshold": 1.0 if options.get("local_mode") else _memory_threshold(),
        "task_history": _task_history(),
        "local_mode": bool(options.get("local_mode")),
        "is_standalone": is_standalone,
        "cluster": cluster,
        "uses_numpy": is_standalone or "numpy" in sys.modules,
    }


def _task_history() -> int | None:
    text = os.environ.get("RAYLITE_TASK_HISTORY")
    if text and not (text.isascii() and text.isdigit() and int(text) <= _LONGEST_HISTORY):
        raise ValueError(
            f"RAYLITE_TASK_HISTORY={text!r} is not a count. Give how many tasks a node is to "
            f"remember, from 0 to {_LONGEST_HISTORY}."
        )
    return int(text) if text else None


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
