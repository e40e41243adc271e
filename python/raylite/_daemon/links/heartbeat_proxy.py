"""A process that sends the head a daemon's heartbeats while a debugger is attached to it.

Each heartbeat only resets the node's timeout. So when the debugger, the daemon or the machine goes,
or the network fails, the timeout runs out as usual.
"""

from __future__ import annotations

import os
import select
from contextlib import suppress

from raylite._base.tracing import tracer_of
from raylite._core.wire.messages import parse
from raylite._daemon.net.network import TICK_S
from raylite._protocol import control, handshake
from raylite._protocol.greetings import Hello

_DIAL_S = 2.0


def main() -> None:
    from setproctitle import setproctitle

    setproctitle("raylite::heartbeat-proxy")
    sock = control.inherited_socket()
    (head, token, use_tls, hello), _ = control.receive(sock)
    credentials = handshake.Credentials(token, use_tls)
    daemon = os.getppid()
    with suppress(ConnectionError):
        control.send(sock, ("ready",))
    while not select.select([sock], [], [], TICK_S)[0]:  # Until the daemon closes the socket.
        if tracer_of(daemon):
            with suppress(OSError):
                handshake.dial(head, credentials, parse(Hello, hello), _DIAL_S)[0].close()
