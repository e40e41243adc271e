"""The daemon's process: it takes its settings, runs a node, and begins anew if that is fenced."""

from __future__ import annotations

import faulthandler
import os
import socket
import traceback
from contextlib import suppress
from functools import partial
from typing import Any

from raylite import _control
from raylite._core.node.syscalls import adopt_orphans
from raylite._node.daemon import Node
from raylite._node.exit_watch import ExitWatch
from raylite._system import limits
from raylite._system.sessions import Session


def main() -> None:
    sock = _control.inherited_socket()
    (_, path, config), _ = _control.receive(sock)
    faulthandler.enable()
    os.chdir("/")
    limits.process_name = "The raylite daemon"
    limits.raise_descriptor_limit()
    adopt_orphans()  # The workers of a template that dies.
    session = Session(path)
    code = 1
    try:
        node = _make_node(session, config, sock)
        if node is None:
            return
        if config["parent_pid"] is not None:
            stop = partial(node.stop, "the program that started it has ended")
            ExitWatch(node.loop, config["parent_pid"], stop)
        node.loop.later(0.01, _set_title)
        node.run()
        if node.must_rejoin:
            _begin_anew(session, config)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        session.remove_spill()
        os._exit(code)


def _make_node(session: Session, config: dict[str, Any], sock: socket.socket) -> Node | None:
    """Return the node, or else tell the starter and the log why there is none."""
    try:
        session.lock()
        return Node(session, config, sock)
    except (OSError, RuntimeError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno is None:
            text = details = str(error)  # One of ours, which says it all.
        else:
            text = limits.describe_failure("start the raylite daemon", error)
            details = traceback.format_exc()
        with suppress(OSError):
            print(details)
        with suppress(OSError):
            _control.send(sock, ("refused", text))
        return None


def _begin_anew(session: Session, config: dict[str, Any]) -> None:
    """Become a new node with the same settings. Nothing that the old one knew may survive."""
    for name in os.listdir(session.spill):
        os.unlink(f"{session.spill}/{name}")
    config["cluster"]["is_rejoining"] = True
    ours, theirs = _control.socket_pair()
    _control.send(ours, ("config", session.path, config))
    os.dup2(theirs.fileno(), _control.CHILD_SOCKET_FD)
    os.set_inheritable(_control.CHILD_SOCKET_FD, True)
    command = _control.python_command(__name__)
    os.execv(command[0], command)


def _set_title() -> None:
    from setproctitle import setproctitle

    setproctitle("raylite::daemon")
