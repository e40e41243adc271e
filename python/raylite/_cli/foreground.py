"""`raylite start --block`: a process that stays for as long as its node does.

The process is fit to be a service's main process, or PID 1: it handles signals from its first
moment, reaps every child, and copies the daemon's log to its own output.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raylite import exceptions
from raylite._base import log_reader
from raylite._base.commands import Failure
from raylite._base.logfile import log_tail
from raylite._base.sessions import Session
from raylite._base.text import safe
from raylite._client import connecting, discovery, launch
from raylite._client.runtime import Runtime
from raylite._protocol import requests
from raylite._protocol.daemon_exit import describe_daemon_exit
from raylite._protocol.settings import ClusterSettings, Welcome

_RETRY_S = 0.5
_REMIND_S = 60.0
_DIAL_S = 5.0
_LOG_S = 1.0
_HEADLESS_S = 10.0  # How long a drain waits for a head that is silent.


def start_node(options: dict[str, Any], cluster: ClusterSettings) -> tuple[int, Session, Welcome]:
    """Wait for the head, and start a node that ends with this process. Call `stay` next."""
    if cluster["redis"]:
        from setproctitle import setproctitle

        setproctitle("raylite start --block")  # The URL may hold a password.
    _handle_signals(lambda *_: sys.exit(0))
    cluster["outwaits_head"] = True
    while True:
        if cluster["role"] != "head":
            _await_head(cluster)
        try:
            started = launch.start_node(options, cluster, ends_with_us=True)
        except ConnectionError:
            if cluster["role"] == "head" or _why_no_head(cluster) is None:
                raise
        else:
            _handle_signals(lambda number, _: _signals.append(number))
            return started


_signals: list[int] = []  # Signals received since the node started, for `stay` to handle.


def stay(pid: int, session: Session) -> None:
    """SIGTERM drains the node. SIGINT, SIGHUP and a second SIGTERM stop it at once."""
    wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    may_drain = discovery.node_record(session).get("role") == "node"
    place, was_stopped = None, False

    def give_up(why: str) -> None:
        _say(f"Stopping without a drain. {why}")
        os.kill(os.getpid(), signal.SIGINT)

    while (code := _reap().get(pid)) is None:
        while _signals:
            if _signals.pop(0) == signal.SIGTERM and may_drain:
                _say("Draining this node, because of SIGTERM. A second one stops it at once.")
                threading.Thread(target=_drain, args=(session, give_up), daemon=True).start()
            else:
                was_stopped = True
                os.kill(pid, signal.SIGTERM)
            may_drain = False
        if select.select([wakeup], [], [], _LOG_S)[0]:
            os.read(wakeup, 4096)
        place = _copy_log(session, place)
    _copy_log(session, place)
    session.remove_spill()
    # A daemon has no signal handler while it waits to join anew.
    if code and not (was_stopped and code == -signal.SIGTERM):
        log, how = session.daemon_log, describe_daemon_exit(session, code)
        raise Failure(f"The daemon {how}. Its log is {log}.{log_tail(log)}")


def _handle_signals(handler: Callable[[int, Any], Any]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, handler)


def _await_head(cluster: ClusterSettings) -> None:
    from raylite._base.addresses import format_address

    said_at = None
    while (problem := _why_no_head(cluster)) is not None:
        if said_at is None or time.monotonic() - said_at > _REMIND_S:
            said_at = time.monotonic()
            _say(f"Waiting for the head at {format_address(*_head_of(cluster))}. {problem}")
        _reap()
        time.sleep(_RETRY_S)


def _why_no_head(cluster: ClusterSettings) -> str | None:
    """Return None if the head answers. Raise if waiting would not help, as with a wrong token."""
    from raylite._protocol import handshake
    from raylite._protocol.greetings import Hello, Probe

    credentials = handshake.Credentials(cluster["token"], cluster["tls"])
    hello = Hello(0, 0, "", Probe().wire)
    try:
        handshake.dial(_head_of(cluster), credentials, hello, _DIAL_S)[0].close()
    except OSError as error:
        if getattr(error, "is_final", False):
            raise
        return str(error)
    return None


def _head_of(cluster: ClusterSettings) -> tuple[str, int]:
    assert cluster["head"] is not None
    return cluster["head"]


def _reap() -> dict[int, int]:
    codes = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            codes[found[0]] = os.waitstatus_to_exitcode(found[1])
    return codes


def _drain(session: Session, give_up: Callable[[str], None]) -> None:
    try:
        with connecting.observe(session) as runtime:
            threading.Thread(target=_watch_head, args=(runtime, give_up), daemon=True).start()
            request, node_id = runtime.client.request, runtime.node["node_id"]
            if request(requests.DrainNode(node_id, False)) is not None:
                # The node has to go all the same, and a forced drain saves what can move.
                _say(f"Forcing the drain. {request(requests.DescribeDrainLosses())}".rstrip())
                if (refusal := request(requests.DrainNode(node_id, True))) is not None:
                    give_up(refusal)
    except exceptions.LocalRayletDiedError:
        pass
    except (OSError, exceptions.RayError) as error:
        give_up(str(error))


def _watch_head(runtime: Runtime, give_up: Callable[[str], None]) -> None:
    """Objects move to the head's node, so a drain would never end without a head."""
    try:
        while True:
            runtime.client.request(requests.KvGet(b"", b""), timeout_s=_HEADLESS_S)
            time.sleep(1)
    except TimeoutError:
        give_up(f"The head has not answered for {_HEADLESS_S:g} s.")
    except exceptions.RayError:  # The drain is over.
        pass


def _copy_log(session: Session, place: log_reader.Place | None) -> log_reader.Place | None:
    with suppress(OSError):
        while True:
            data, place, _ = log_reader.read(*os.path.split(session.daemon_log), place)
            if not data:
                break
            _say(data.decode(errors="replace").removesuffix("\n"))
    return place


def _say(text: str) -> None:
    """A reader that has gone must not end the node. Threads may call this while Python exits."""
    with suppress(OSError):
        os.write(1, f"{safe(text, chr(10))}\n".encode(errors="backslashreplace"))
