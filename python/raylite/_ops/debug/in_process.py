"""`raylite start --in-process`: the command's own process becomes the daemon."""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from raylite import exceptions
from raylite._base.sessions import Session
from raylite._client import launch
from raylite._daemon import main
from raylite._protocol import control
from raylite._protocol.settings import ClusterSettings, Welcome

_LAST_WORDS_S = 3.0


def run(
    options: dict[str, Any],
    cluster: ClusterSettings,
    announce: Callable[[int, Session, Welcome], None],
) -> NoReturn:
    session, config = launch.prepare_daemon(options, True, cluster)
    ours, theirs = control.socket_pair()
    # As in any daemon, a queue.py in the working directory must not stand in for Python's.
    sys.path[:] = control.python_command(main.__name__)[4:]
    sys.argv[:] = ["-c", *sys.path]
    has_joined = threading.Event()

    def greet() -> None:
        try:
            with ours:
                ours.recv(1, socket.MSG_PEEK)  # No timeout: a debugger may hold the daemon's start.
                welcome, fds = launch.await_welcome(ours, session)
                control.close_all(fds)
        except exceptions.RaySystemError as error:
            print(f"raylite start: {error.args[0]}", file=sys.stderr, flush=True)
        else:
            has_joined.set()
            announce(os.getpid(), session, welcome)

    greeter = threading.Thread(target=greet, daemon=True)
    greeter.start()
    code = main.serve(session, config, theirs)
    theirs.close()
    greeter.join(_LAST_WORDS_S)  # The thread may be waiting for a dashboard to start.
    os._exit(code if has_joined.is_set() else 1)
