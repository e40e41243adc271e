"""Wires a daemon's links together. A local session has none, and does not import them."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from raylite._base.tracing import tracer_of
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Member
from raylite._daemon.head.head import Head
from raylite._daemon.lifetime import Lifetime
from raylite._daemon.links.acceptor import Acceptor
from raylite._daemon.links.debugger import DebuggerGuard
from raylite._daemon.links.head_link import HeadLink
from raylite._daemon.links.peers import Peers
from raylite._daemon.links.prober import Prober
from raylite._daemon.links.transfers import Transfers
from raylite._daemon.member.agent import Agent
from raylite._daemon.net.listener import Listener
from raylite._daemon.net.network import TICK_S
from raylite._daemon.observe.reports import Reports
from raylite._daemon.pacing import until_beat
from raylite._daemon.threads import Threads
from raylite._protocol.greetings import Hello, OpenMemberLink
from raylite._protocol.messages import NotAdmitted
from raylite._protocol.settings import ClusterSettings


class Membership:
    def __init__(
        self,
        loop: Loop,
        threads: Threads,
        peers: Peers,
        transfers: Transfers,
        agent: Agent,
        head: Head | None,
        reports: Reports,
        lifetime: Lifetime,
        settings: ClusterSettings,
    ) -> None:
        self.peers = peers
        self.transfers = transfers
        self.debugger_guard = DebuggerGuard(loop, peers.endpoint, agent.bus, reports.log_path)
        self.head_link: HeadLink | None = None
        self._loop = loop
        self._agent = agent
        self._reports = reports
        self._has_joined = settings["is_rejoining"]  # With this head or an earlier one.
        self._prober: Prober | None = None
        self._listener: Listener[Hello] | None = None
        if head is None:
            self.head_link = HeadLink(threads, peers, agent, reports, lifetime, settings)
        else:
            self._prober = Prober(threads, peers, head)
        if peers.endpoint.listening is not None:
            rows = None if head is None else head.roster.rows
            acceptor = Acceptor(threads, peers, rows, transfers.serve)
            self._listener = Listener(
                loop,
                peers.endpoint.listening,
                peers.endpoint.credentials,
                Hello,
                acceptor.reply_to,
                acceptor.accepted,
                reports.log,
                reports.failure,
            )
        agent.cluster.pull_manager.transfers = transfers
        agent.on_registered.append(self._registered)
        agent.on_member_died[:0] = peers.member_died, transfers.member_died

    def join(self, failed: Callable[[str], None]) -> None:
        self._agent.bus.on(NotAdmitted, partial(self._not_admitted, failed))
        self._loop.later(TICK_S, self._tick)
        if tracer := tracer_of(os.getpid()):
            self.debugger_guard.expect(tracer, self._report_unguarded)
        if self.head_link is not None:
            self.head_link.join(failed)
        if self._prober is not None:
            self._agent.head_found(self.peers.head_key)
            self._prober.probe_all()

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self.peers.network.close()

    def _registered(self) -> None:
        self._has_joined = True
        if not self._agent.bus.me.facts.get("is_onlooker"):  # It may be admitted unstored.
            self.peers.endpoint.link_purpose = OpenMemberLink()

    def _not_admitted(self, failed: Callable[[str], None], _: Member, outage: str) -> None:
        """The head's own node gets this message too, if the journal fails as the head starts."""
        text = f"The head at {self.peers.endpoint.head_name} cannot admit this node now. {outage}"
        if self._has_joined:
            self._reports.problem(None, text)
        else:
            failed(text)

    def _report_unguarded(self, problem: str | None) -> None:
        if problem is not None:
            self._reports.problem(None, f"A pause in the debugger may end this node. {problem}")

    def _tick(self) -> None:
        if not self.peers.network.is_closed:
            self._loop.later(until_beat(TICK_S), self._tick)
            self.peers.network.tick()
            if self.head_link is not None:
                self.head_link.tick()
