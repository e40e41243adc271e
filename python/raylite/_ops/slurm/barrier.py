"""Every other rank reports to rank 0, proving the token, and stays until rank 0 hangs up.

So the command starts only on a whole cluster, and the other ranks know at once when rank 0 ends.
"""

from __future__ import annotations

import socket
import time
from contextlib import suppress
from typing import Any

from raylite._base import addresses
from raylite._base.commands import Failure
from raylite._base.notices import say
from raylite._core.node.loop import Loop, Turn
from raylite._daemon.net.listener import Listener
from raylite._ops.slurm.rendezvous import Rendezvous
from raylite._ops.slurm.step import Step
from raylite._protocol import handshake
from raylite._protocol.greetings import Accepted, RankHello

_POLL_S = 0.1
_NOTICE_S = 10.0
_BROADCAST_S = 2.0  # Between tries of sbcast.
_DIAL_S = 10.0
_RELEASE_S = 20.0
_LISTED = 10


class Barrier:
    """Rank 0's side of the barrier."""

    def __init__(self, step: Step, rendezvous: Rendezvous, timeout_s: float, use_tls: bool) -> None:
        self._step = step
        self._rendezvous = rendezvous
        self._timeout_s = timeout_s
        self._use_tls = use_tls
        self._sockets: list[socket.socket] = []
        self._missing = set(range(1, step.rank_count))
        self._problems: list[str] = []

    def wait(self, ip: str, token: bytes, head: str | None) -> None:
        """Return once every rank has joined `head`. With no head, the ranks are only to exit."""
        self._loop = Loop()
        credentials = handshake.Credentials(token, self._use_tls, is_acceptor=True)
        port = addresses.listen(ip, 0)
        listener = Listener(
            self._loop, port, credentials, RankHello, lambda _: Accepted(0, ""), self._accepted, say
        )
        try:
            where = ip, port.getsockname()[1]
            contents = {"rank_0": where, "head": head, "totals": self._step.totals}
            is_shared = self._rendezvous.publish({**contents, "token": token.hex()})
            self._started_at, self._has_said = time.monotonic(), False
            self._broadcast_at = self._started_at + _NOTICE_S * is_shared
            self._tick()
            self._loop.run(Turn())
        finally:
            listener.close()
            self._rendezvous.withdraw()
        if self._problems:
            raise Failure("\n".join(["The command was not run.", *self._problems[:_LISTED]]))

    def release(self) -> None:
        """Let the other ranks go and await their cleanup: Slurm may kill them when rank 0 exits."""
        deadline = time.monotonic() + _RELEASE_S
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_WR)
        for sock in self._sockets:
            with sock, suppress(OSError):
                sock.settimeout(max(deadline - time.monotonic(), 0.001))
                sock.recv(1)

    def _accepted(self, sock: socket.socket, hello: RankHello) -> None:
        self._sockets.append(sock)
        if hello.rank in self._missing and hello.problem is not None:
            who = f"Rank {hello.rank}, on {hello.machine},"
            self._problems.append(f"{who} could not start its node: {hello.problem}")
        self._missing.discard(hello.rank)
        if not self._missing:
            self._loop.stop()

    def _tick(self) -> None:
        now = time.monotonic()
        waited_s = now - self._started_at
        ranks = ", ".join(map(str, sorted(self._missing)[:_LISTED]))
        who = f"{len(self._missing)} of the {self._step.rank_count} ranks ({ranks})"
        if waited_s > self._timeout_s:
            advice = advice_on(self._rendezvous)
            self._problems.insert(0, f"{who} did not report in {self._timeout_s:g} s. {advice}")
            self._loop.stop()
            return
        if waited_s > _NOTICE_S and not self._has_said:
            self._has_said = True
            say(f"Still waiting for {who}, for up to {self._timeout_s:g} s.")
        if now >= self._broadcast_at and not self._step.has_one_machine:
            self._broadcast_at = now + _BROADCAST_S
            self._rendezvous.broadcast()
        self._loop.later(_POLL_S, self._tick)


def await_rendezvous(step: Step, rendezvous: Rendezvous, timeout_s: float) -> dict[str, Any]:
    deadline = time.monotonic() + timeout_s
    while (contents := rendezvous.read()) is None:
        if time.monotonic() > deadline:
            raise Failure(
                f"Rank {step.rank}, on {step.machine}, had no word from rank 0 in {timeout_s:g} s. "
                f"{advice_on(rendezvous)}"
            )
        time.sleep(_POLL_S)
    return contents


def report(
    step: Step, contents: dict[str, Any], problem: str | None, timeout_s: float, use_tls: bool
) -> socket.socket:
    """Report to rank 0, and return a socket that becomes readable when this rank is to exit."""
    credentials = handshake.Credentials(bytes.fromhex(contents["token"]), use_tls)
    hello = RankHello(step.rank, step.machine, problem and problem[:4000])
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return handshake.dial(tuple(contents["rank_0"]), credentials, hello, _DIAL_S)[0]
        except OSError as error:
            # Among thousands of ranks, a handshake may be cut short or slow.
            is_worth_retrying = isinstance(error, TimeoutError | handshake.HandshakeError)
            is_worth_retrying &= not getattr(error, "is_final", False)
            if not is_worth_retrying or time.monotonic() > deadline:
                raise Failure(
                    f"Rank {step.rank}, on {step.machine}, cannot reach rank 0. If that has not "
                    f"ended, choose another network with --interface. {error}"
                ) from None
        time.sleep(_POLL_S)


def advice_on(rendezvous: Rendezvous) -> str:
    advice = (
        "Every task of the step must run this command, and see the file "
        f"{rendezvous.shared_path} or get it from sbcast. Name a folder that they share with "
        "--shared-dir, or allow more time with --timeout."
    )
    return " ".join([advice, *rendezvous.problems.values()])
