"""For `raylite doctor`: the findings on this node's machine, and which nodes it can dial."""

from __future__ import annotations

import time
from collections import deque
from functools import partial
from typing import Any

from raylite._base.addresses import format_address
from raylite._base.checkup import Machine, examine
from raylite._base.limits import describe_failure
from raylite._core.cluster.bus import MessageBus
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Member
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.links.peers import Peers
from raylite._daemon.queries.fan_out import Unanswerable
from raylite._daemon.threads import Threads
from raylite._protocol import queries
from raylite._protocol.greetings import Probe
from raylite._protocol.handshake import cause_of
from raylite._protocol.query import Row
from raylite._protocol.requests import Later, Reply

_DIALS_AT_ONCE = 32


class Checkup:
    def __init__(
        self, loop: Loop, threads: Threads, bus: MessageBus, peers: Peers | None, spill_folder: str
    ) -> None:
        self._loop = loop
        self._threads = threads
        self._bus = bus
        self._peers = peers
        self._spill_folder = spill_folder

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(queries.CheckMachine, self._check_machine)
        dispatcher.on(queries.CheckLinks, self._check_links)

    def _has_workers(self) -> bool:
        return self._bus.me.facts["role"] != "driver"

    def _check_machine(self, _: Member) -> Later[Row | None] | None:
        return self._examine if self._has_workers() else None

    def _examine(self, reply: Reply[Any]) -> None:
        resources, now = self._bus.me.facts["resources"], time.time()
        store_bytes = int(resources["object_store_memory"])
        machine = Machine(self._spill_folder, resources["CPU"], store_bytes)

        def done(findings: Any, error: Exception | None) -> None:
            if error is None:
                reply({"findings": [tuple(each) for each in findings], "time": now})
            else:
                reply(Unanswerable(f"failed. {describe_failure('check its machine', error)}"))

        self._threads.run_alone(partial(examine, machine), done)

    def _check_links(self, _: Member, patience_s: float) -> Later[dict[str, Row] | None] | None:
        if not self._has_workers():
            return None
        others = [m for m in self._bus.living() if m is not self._bus.me and m.facts["port"]]
        dials = _Dials(self._threads, self._peers, others)
        self._loop.later(patience_s, dials.finish)
        return dials.start


class _Dials:
    """Dials other nodes. Each dial is a whole handshake on a new connection, even if linked."""

    def __init__(self, threads: Threads, peers: Peers | None, others: list[Member]) -> None:
        self._threads = threads
        self._peers = peers
        self._waiting = deque(others)
        self._open_count = 0
        # By node id. A node that has not been dialled is left out.
        self._outcomes: dict[str, dict[str, Any]] = {}
        self._reply: Reply[Any] | None = None

    def start(self, reply: Reply[Any]) -> None:
        self._reply = reply
        self._go_on()

    def _go_on(self) -> None:
        peers = self._peers
        while peers and self._waiting and self._open_count < _DIALS_AT_ONCE:
            member = self._waiting.popleft()
            if (address := peers.address_of(member.key)) is not None:
                outcome = self._outcomes[member.facts["node_id"]] = {
                    "address": format_address(*address),
                    "problem": "connecting timed out",
                }
                self._open_count += 1
                dial = partial(peers.endpoint.dial, address, member.key, Probe())
                self._threads.run_alone(dial, partial(self._dialled, outcome))
        if not self._open_count:
            self.finish()

    def _dialled(self, outcome: dict[str, Any], result: Any, error: Exception | None) -> None:
        self._open_count -= 1
        if error is None:
            result[0].close()
        outcome["problem"] = error and cause_of(error)
        self._go_on()

    def finish(self) -> None:
        self._waiting.clear()
        reply, self._reply = self._reply, None
        if reply is not None:
            reply(self._outcomes)
