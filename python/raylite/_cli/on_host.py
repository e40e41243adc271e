"""Runs on a host: what `ray` means in a cluster's commands, and the launcher's queries about nodes.

Nodes that start here are marked with the cluster's folder, and only such nodes are stopped. The
link `session` in that folder leads to the first such node.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
from contextlib import suppress
from typing import Any

from raylite import _cli, exceptions
from raylite._base.sessions import Session, temp_root
from raylite._client import connecting, discovery
from raylite._ops.launcher.bootstrap import is_environment, reply
from raylite._protocol import requests

_ANSWER_S = 10.0
_POLL_S = 0.2
_USAGE_STATS = ("disable-usage-stats", "enable-usage-stats")


def main(folder: str, action: str, arguments: list[str]) -> None:
    if action == "nodes":
        reply(_await_nodes(folder, float(arguments[0])))
    elif action == "ids":
        reply([discovery.node_record(session).get("node_id") for session in _sessions(folder)])
    elif arguments[:1] == ["start"]:
        sys.exit(_start(folder, arguments[1:]))
    elif arguments[:1] == ["stop"]:
        sys.exit(_stop(folder, arguments[1:]))
    elif not arguments or arguments[0] not in _USAGE_STATS:  # raylite collects no statistics.
        sys.exit(_cli.main(arguments))


def _start(folder: str, arguments: list[str]) -> int:
    _check_environment()
    words = iter(arguments)
    arguments = []
    for word in words:
        if word == "--autoscaling-config":
            next(words, None)
        elif word != "--block" and not word.startswith("--autoscaling-config="):
            arguments.append(word)
    if _value_of("--node-name", arguments) is None:
        arguments.append(
            f"--node-name={os.environ.get('RAYLITE_HOST') or os.path.basename(folder)}"
        )
    head_ip = os.environ.get("RAY_HEAD_IP", "")
    if "--head" in arguments and ":" in head_ip and not _value_of("--node-ip-address", arguments):
        arguments.append(f"--node-ip-address={head_ip}")  # Or the head binds only IPv4.
    is_placed = any(_value_of(flag, arguments) for flag in ("--state-dir", "--redis"))
    if "--head" in arguments and not is_placed and _value_of("--port", arguments) != "0":
        arguments.append(f"--state-dir={folder}/journal")
    if (root := _root(_value_of("--temp-dir", arguments))) not in _roots(folder):
        with open(f"{folder}/temp_dirs", "a") as file:
            print(root, file=file)

    # Whether `import ray` means raylite in a worker is for each job to say.
    lib = f"{folder}/lib"
    sys.path[:] = [path for path in sys.path if path != lib]
    paths = [path for path in os.environ.pop("PYTHONPATH", "").split(":") if path not in (lib, "")]
    if paths:
        os.environ["PYTHONPATH"] = ":".join(paths)
    os.environ.pop("RAYLITE_ADDRESS", None)
    os.environ[discovery.OWNER_VARIABLE] = folder
    try:
        return _cli.main(["start", *arguments])
    finally:
        _link_session(folder)


def _stop(folder: str, arguments: list[str]) -> int:
    os.environ[discovery.OWNER_VARIABLE] = folder
    roots = [root for root in _roots(folder) if os.path.isdir(root)]
    codes = [_cli.main(["stop", f"--temp-dir={root}", *arguments]) for root in roots]
    _link_session(folder)
    return max(codes, default=0)


def _check_environment() -> None:
    """Nodes would silently lack the packages of an environment that the command has activated."""
    if python := shutil.which("python"):
        prefix = os.path.dirname(os.path.dirname(os.path.abspath(python)))
        if is_environment(prefix) and not os.path.samefile(prefix, sys.prefix):
            sys.exit(
                f"This command has activated {prefix}, but raylite is installed in {sys.prefix}. "
                f"To use the first, write `python: {python}` under `raylite` in the cluster's file."
            )


def _value_of(flag: str, arguments: list[str]) -> str | None:
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name == flag:
            return value if equals else following
    return None


def _root(temp_dir: str | None) -> str:
    try:
        return temp_root(temp_dir)
    except OSError as error:
        sys.exit(f"Cannot use the temp folder: {error}")


def _roots(folder: str) -> list[str]:
    try:
        with open(f"{folder}/temp_dirs") as file:
            return file.read().splitlines()
    except FileNotFoundError:
        return []


def _sessions(folder: str) -> list[Session]:
    found = [each for root in _roots(folder) for each in discovery.standalone_sessions(root)]
    return [session for session in found if discovery.owner_of(session) == folder]


def _link_session(folder: str) -> None:
    link = f"{folder}/session"
    with suppress(FileNotFoundError):
        os.unlink(link)
    if sessions := _sessions(folder):
        with suppress(FileExistsError):  # Two starts at once.
            os.symlink(sessions[0].path, link)


def _await_nodes(folder: str, patience_s: float) -> list[dict[str, Any]]:
    """Describe the nodes, after waiting up to `patience_s` for them to start and join."""
    deadline = time.monotonic() + patience_s
    while True:
        nodes = [_describe(session) for session in _sessions(folder)]
        if (nodes and not any(node["problem"] for node in nodes)) or time.monotonic() >= deadline:
            return nodes
        time.sleep(_POLL_S)


def _describe(session: Session) -> dict[str, Any]:
    record = discovery.node_record(session)
    members, problem = {}, None
    try:
        with connecting.observe(session, timeout_s=_ANSWER_S) as runtime:
            rows = runtime.client.request(requests.GetStatus(), timeout_s=_ANSWER_S)[
                "nodes"
            ]  # From the head.
        members = {row["NodeID"]: row["Resources"] for row in rows if row["Alive"]}
        if record.get("node_id") not in members:
            problem = "It is not a member of the cluster."
    except (OSError, exceptions.RayError) as error:
        problem = str(error) or "The head does not answer."
    return {
        "id": record.get("node_id"),
        "is_head": record.get("role") == "head",
        "port": record.get("port"),
        "members": members,
        "problem": problem and f"{problem} Its log is {session.daemon_log}.",
    }
