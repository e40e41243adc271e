"""Runs a worker under gdb or another tool.

The fork server's child waits for that worker, and then exits with the same status.
"""

from __future__ import annotations

import os
import resource
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from setproctitle import setproctitle

from raylite._base.exits import has_exited
from raylite._base.tools import choice
from raylite._base.tools.handover import Handover
from raylite._protocol import control

_POLL_S = 0.05


def run_under_tool(is_other_interpreter: bool) -> None:
    """Return only if no tool is asked for after all."""
    try:
        tool = choice.from_environment("WORKER")
        if tool is None:
            return
        setproctitle("raylite::tool")
        if is_other_interpreter:
            arguments = [*sys.argv[:-1], "worker"]
        else:
            arguments = control.python_command("raylite._worker.main")[2:]
        handover = Handover(tool, "a worker")
        link = control.CHILD_SOCKET_FD
        pid = handover.run(arguments, {link: link, 1: 1, 2: 2}, is_worker=True)
    except (ValueError, OSError) as error:
        print(error, file=sys.stderr)
        os._exit(1)
    os.close(link)
    if pid is not None and handover.process is not None and handover.process.poll() is None:
        code = handover.process.wait()
        if has_exited(pid) or code:
            _exit_with(code)
    if pid is not None:
        while not has_exited(pid):
            time.sleep(_POLL_S)
        print("The worker has ended. Only the terminal that ran it knows how.", file=sys.stderr)
    os._exit(1)


def _exit_with(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Spares the worker's own core dump.
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code % 256)
