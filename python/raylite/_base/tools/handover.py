"""Starts a daemon or worker under a tool, or has the user do so. entry.py is the other side."""

from __future__ import annotations

import json
import os
import select
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from raylite._base.notices import say
from raylite._base.tools import entry
from raylite._base.tools.choice import SUFFIXES, Tool

_POLL_MS = 100


class Handover:
    def __init__(self, tool: Tool, what: str) -> None:
        """`what` names the process for the user."""
        self.process: subprocess.Popen[bytes] | None = None  # The tool, if it is our child.
        self._tool = tool
        self._what = what

    def run(self, arguments: list[str], fds: Mapping[int, int], is_worker: bool) -> int | None:
        """Return the pid of the process that has taken over, or None if it is no longer needed.

        `arguments` are Python's own, and `fds` are keyed by their numbers in the new process.
        """
        name = f"raylite-{os.urandom(8).hex()}"  # Abstract, so that a kill leaves no file behind.
        command = [*self._tool.prefix, sys.executable, "-u", entry.__file__, name]
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as listener:
            listener.bind(f"\0{name}")
            listener.listen()
            if self._tool.is_printed:
                hint = "" if self._tool.prefix else ", after a tool such as `gdb --args`"
                say(f"Waiting for you to run {self._what} in a terminal of this machine{hint}:")
                print(shlex.join(command), file=sys.stderr, flush=True)
            else:
                self.process = subprocess.Popen(command, env=_variables())
            sock = self._accept(listener, next(iter(fds.values())))
        if sock is None:
            return None
        offer: dict[str, Any] = {
            "arguments": arguments,
            "path": sys.path,
            "variables": _variables(),
            "targets": list(fds),
            # A worker is killed by its group. A daemon must not get the driver's Ctrl-C.
            "leads_group": is_worker or self.process is not None,
        }
        with sock:
            sock.setblocking(True)
            socket.send_fds(sock, [b"."], list(fds.values()))
            sock.sendall(json.dumps(offer).encode())
            return entry.peer_of(sock)[0]

    def _accept(self, listener: socket.socket, link: int) -> socket.socket | None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        poller.register(link, select.POLLRDHUP)
        has_told = False
        while True:
            ready = dict(poller.poll(_POLL_MS))
            if link in ready:
                return None
            if ready:
                sock, _ = listener.accept()
                if entry.peer_of(sock)[1] == os.geteuid():
                    return sock
                sock.close()
            elif self.process is not None and (code := self.process.poll()) is not None:
                tool = shlex.join(self._tool.prefix)
                if code:
                    raise ChildProcessError(
                        f"`{tool}` ended with status {code} before it ran {self._what}. It must "
                        "run the command that follows it; its own message is on stderr."
                    )
                if not has_told:  # As `tmux new-window` does, it may have passed the command on.
                    has_told = True
                    say(f"`{tool}` has ended. Waiting for what it started to run {self._what}.")


def _variables() -> dict[str, str]:
    """Drop the tool's variables, or a daemon that a task starts would get the tool too."""
    dropped = [f"RAYLITE_DAEMON_{suffix}" for suffix in SUFFIXES]
    return {name: value for name, value in os.environ.items() if name not in dropped}
