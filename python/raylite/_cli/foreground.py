"""`raylite start --block`: a process that stays for as long as its node does."""

from __future__ import annotations

import os
import signal
from typing import Any

from raylite._cli.common import Failure
from raylite._node import launch
from raylite._system.exits import describe_exit
from raylite._system.logfile import log_tail
from raylite._system.sessions import Session


def start_node(
    options: dict[str, Any], cluster: dict[str, Any]
) -> tuple[int, Session, dict[str, Any]]:
    """As `launch.start_node`, for a node that ends with this process. Call `stay` next."""
    if cluster["redis"]:
        from setproctitle import setproctitle

        setproctitle("raylite start --block")  # The URL may hold a password.
    pid, session, welcome = launch.start_node(options, cluster, ends_with_us=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda *_: os.kill(pid, signal.SIGTERM))
    return pid, session, welcome


def stay(pid: int, session: Session) -> None:
    if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        session.remove_spill()
        log = session.daemon_log
        raise Failure(f"The daemon {describe_exit(code)}. Its log is {log}.{log_tail(log)}")
