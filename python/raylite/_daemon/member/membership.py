"""A daemon's place in a cluster: its port, its link to the head, and, on the head, the journal.

This is the I/O around the agent and the head, which have none of their own.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._base import addresses
from raylite._base.addresses import format_address
from raylite._base.tracing import tracer_of
from raylite._core.serialization.encoder import encode_plain
from raylite._daemon.head.journal import Journal, open_journal
from raylite._daemon.net.listener import Listener
from raylite._daemon.net.network import TICK_S, Network
from raylite._daemon.pacing import until_beat
from raylite._protocol import greetings, handshake

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member
    from raylite._daemon.member.debugger import Guard, Ready
    from raylite._daemon.node import Node
    from raylite._daemon.threads import Done

Address = tuple[str, int]

DIAL_S = 5.0
_HEAD_NOTICE_S = 3.0
_HEAD_PATIENCE_S = {"node": 3600.0, "driver": 120.0}
_PAUSED_HEAD_PATIENCE_S = 86400.0
_LAST_REPORT_S = 0.1
_PROBES = 3
_SAME_RAYLITE = "Install the same raylite on both nodes."
_FENCED = "It is no longer a member of this cluster: "


class Membership:
    """Blocks while it opens the journal or first dials the head: make it before the loop runs."""

    def __init__(self, node: Node, key: int, settings: dict[str, Any]) -> None:
        self.key = key
        self.loop = node.loop
        self.role: str = settings["role"]
        self.head_key = key if self.role == "head" else 0
        self.journal = Journal()
        self.network = Network(self)
        self.port = 0
        self._node = node
        self._settings = settings
        self._listener: Listener | None = None
        self._first_link: socket.socket | None = None
        self._head_lost_at: float | None = None
        self._guard: Guard | None = None
        self._debugged: set[int] = set()  # The keys of the nodes that have a debugger attached.
        self._is_dialling_head = self._is_closed = False
        self._has_said_head_lost = self._has_said_head_refuses = False
        self.credentials = handshake.Credentials(
            settings["token"], settings["tls"], is_acceptor=self.role != "driver"
        )
        self.ip: str = node.config["ip"]
        if self.role != "driver":
            # A node is dialled back at the address from which it reaches the head.
            is_ipv6 = self.role == "node" and ":" in settings["head"][0]
            port = addresses.listen(self.ip or ("::" if is_ipv6 else None), settings["port"])
            self.port = port.getsockname()[1]
            self._listener = Listener(
                self.loop,
                port,
                self.credentials,
                self._answer,
                self._accepted,
                node.output.log,
                node.report_failure,
            )
        self.cluster_id = ""
        if self.role == "head":
            self.ip = self.ip or addresses.default_ip()
            self.head_address: Address = self.ip, self.port
            self._open_journal()
        else:
            self.head_address = tuple(settings["head"])
            self._reach_head()

    @property
    def has_lost_head(self) -> bool:
        return self._head_lost_at is not None

    @property
    def head_name(self) -> str:
        return format_address(*self.head_address)

    def _open_journal(self) -> None:
        node, settings = self._node, self._settings
        self.journal = open_journal(
            settings["state_folder"],
            settings["redis"],
            f"head-{self.port}" if settings["redis"] else "head",
            node.threads.call_on_loop,
            self._report_everywhere,
            self._give_way,
            self._refuse_second_head,
        )
        self.cluster_id = self.journal.tables.get("cluster", {}).get(b"id") or os.urandom(8).hex()
        self.journal.set("cluster", b"id", self.cluster_id)

    def _refuse_second_head(self, rows: list[Any]) -> None:
        for row in rows:
            address = row["facts"]["ip"], row["facts"]["port"]
            is_own = address[0] == self.ip or (
                not self._node.config["ip"] and addresses.is_local(address[0])
            )
            if row["facts"]["role"] != "head" or row["reason"] or is_own:
                continue
            try:
                self.dial(address, 0, "probe")[0].close()
            except handshake.NotRayliteError:
                continue
            except handshake.HandshakeError as error:
                # A head with another token, TLS setting, protocol or Python has answered too.
                # Only a node that is no head refuses this hello.
                if not error.is_final or error.refusal is not None:
                    continue
            except OSError:
                continue
            raise OSError(
                f"The head at {format_address(*address)} is running, and keeps its tables in the "
                "same Redis database. Stop it first, or give this head a database of its own, "
                "as in --redis redis://HOST:PORT/1."
            )

    def _report_everywhere(self, text: str) -> None:
        assert self._node.head is not None
        self._node.output.log(text)
        self._node.head.report(text)

    def _give_way(self, reason: str) -> None:
        self._report_everywhere(f"The head at {self.head_name} stops, because {reason}.")
        self._node.stop(reason, _LAST_REPORT_S)

    def _reach_head(self) -> None:
        patience_s = _HEAD_PATIENCE_S["node"] if self._settings.get("is_rejoining") else 0
        deadline = time.monotonic() + patience_s
        while self._first_link is None:
            try:
                self._first_link, answer = self.dial(self.head_address, 0, "link")
            except OSError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(1)
        self.head_key, self.cluster_id = answer["key"], answer["cluster"]
        self.ip = self.ip or self._first_link.getsockname()[0]

    def start(self, failed: Callable[[str], None]) -> None:
        """Register with the head, once it has made sure that it can reach this node."""
        self.loop.later(TICK_S, self._tick)
        self._node.agent.bus.handlers["debugged"] = self._note_debugger
        self._node.agent.bus.handlers["piece"] = self.network.take_piece
        self._node.agent.bus.handlers["not_admitted"] = partial(self._not_admitted, failed)
        if tracer := tracer_of(os.getpid()):
            self.expect_debugger(tracer, self._log_problem)
        if self._first_link is not None:
            self.network.adopt(self.head_key, self._first_link)

        def checked(problem: str | None, error: Exception | None) -> None:
            if problem or error:
                failed(problem or str(error))
            else:
                self._node.agent.head_found(self.head_key)

        if self.role == "node":
            self._node.threads.run_alone(self._have_port_checked, checked)
        else:
            checked(None, None)
        if self._node.head is not None:
            for key in self._node.head.nodes:  # Some may have died while there was no head.
                self._probe(key, _PROBES)

    def _not_admitted(self, failed: Callable[[str], None], _: Member, outage: str) -> None:
        text = f"The head at {self.head_name} cannot admit this node now. {outage}"
        if self._node.agent.has_joined or self._settings.get("is_rejoining"):
            self._node.report(None, text)
        else:
            failed(text)

    def record(self, node_id: str) -> None:
        """Leave the file by which drivers and `raylite stop` find this node."""
        facts = {
            "pid": os.getpid(),
            "node_id": node_id,
            "role": self.role,
            "head": self.head_address,
            "port": self.port,
            "ip": self.ip,
        }
        path = f"{self._node.session.path}/node"
        with open(f"{path}.new", "wb") as file:
            file.write(encode_plain(facts))
        os.replace(f"{path}.new", path)

    def close(self) -> None:
        self._is_closed = True
        if self._listener is not None:
            self._listener.close()
        self.network.close()
        self.journal.close()

    def dial(
        self, address: Address, target: int, purpose: str, **more: Any
    ) -> tuple[socket.socket, dict[str, Any]]:
        """Connect to the node with this key, or with 0 to the head. This blocks."""
        hello = {**self.hello(target, purpose), **more}
        sock, answer = handshake.dial(address, self.credentials, hello, DIAL_S)
        if not greetings.is_answer(answer):
            sock.close()
            text = f"The answer of {format_address(*address)} is malformed. {_SAME_RAYLITE}"
            raise handshake.HandshakeError(text, True)
        return sock, answer

    def hello(self, target: int, purpose: str) -> dict[str, Any]:
        return {"purpose": purpose, "key": self.key, "target": target, "cluster": self.cluster_id}

    def address_of(self, key: int) -> Address | None:
        member = self._node.agent.bus.members.get(key)
        if member is None or not member.facts.get("port"):
            return None
        # The head may be known here by another name than the one that it gives itself.
        is_head = key == self.head_key
        return self.head_address if is_head else (member.facts["ip"], member.facts["port"])

    # Debuggers.

    def expect_debugger(self, pid: int, ready: Ready) -> None:
        from raylite._daemon.member.debugger import Guard

        self._guard = self._guard or Guard(self._node)
        self._guard.expect(pid, ready)

    def _log_problem(self, problem: str | None) -> None:
        if problem is not None:
            self._node.report(None, f"A pause in the debugger may end this node. {problem}")

    def _note_debugger(self, member: Member, is_attached: bool) -> None:
        if is_attached:
            self._debugged.add(member.key)
            text = f"The {member} is in a debugger. While it is paused, what needs it waits."
            self._node.report(None, text)
        else:
            self._debugged.discard(member.key)
            self._node.output.log(f"The {member} has left its debugger.")

    # What the network needs.

    def is_dead(self, key: int) -> bool:
        member = self._node.agent.bus.members.get(key)
        return member is not None and not member.is_alive

    def heard(self, key: int) -> None:
        if self._node.head is not None:
            self._node.head.heard(key)

    def check(self, messages: object) -> None:
        self._node.agent.bus.check(messages)

    def garbled(self, key: int, problem: str) -> None:
        member = self._node.agent.bus.members.get(key) or "node at its other end"
        self._node.output.log(
            f"Closed a connection with the {member}. {problem} If that goes on, check the "
            "network, and that both have the same raylite."
        )

    def receive(self, key: int, messages: list[tuple[Any, ...]]) -> None:
        self._node.server.heard_from_node()
        self._node.agent.bus.receive(key, messages)

    def dial_node(self, key: int, done: Done) -> bool:
        """Start to dial, unless it is for the other side, or for `_tick`, to do so."""
        address = self.address_of(key)
        if address is None or self.head_key in (key, self.key) or self._is_closed:
            return False
        self._node.threads.run_alone(lambda: self.dial(address, key, "link")[0], done)
        return True

    def relaying(self, key: int, problem: Exception) -> None:
        agent = self._node.agent
        text = (
            f"The {agent.me} at {self.ip} cannot reach the {agent.bus.members[key]}, so their "
            "traffic goes through the head, which is slower. Open its port, or correct its "
            f"--node-ip-address. {getattr(problem, 'strerror', None) or problem}"
        )
        # A driver is often outside the cluster's firewall.
        if self.role == "driver" or key in self._debugged:
            self._node.output.log(text)
        else:
            self._node.report(None, text)

    def stalling(self, key: int) -> None:
        if key in self._debugged:
            return
        bus = self._node.agent.bus
        self._node.report(
            None,
            f"Connections between the {bus.me} at {self.ip} and the {bus.member(key)} open, and "
            "then fall silent. The network may be failing, or dropping large packets: check the "
            "MTU of both machines, and of any tunnel between them.",
        )

    def link_closed(self, key: int) -> None:
        if key == self.head_key and key in self._debugged:  # A paused head would keep it open.
            self._debugged.remove(key)
            self._head_lost_at = None
        head = self._node.head
        if head is not None and key in head.nodes:
            if head.nodes[key]["facts"]["port"]:
                self._probe(key, _PROBES)
            else:
                head.hung_up(key)

    def _probe(self, key: int, tries: int) -> None:
        """On the head: a port that refuses connections shows at once that its daemon is dead."""
        head = self._node.head
        assert head is not None
        address = head.nodes[key]["facts"]["ip"], head.nodes[key]["facts"]["port"]
        if not address[1] or head.is_dead(key) or self._is_closed or self.network.is_connected(key):
            return

        def probed(_: None, error: Exception | None) -> None:
            if isinstance(error, ConnectionRefusedError) or getattr(error, "refusal", None):
                if not self.network.is_connected(key):
                    head.declare_dead(key, "its daemon was killed or has crashed")
            elif error is not None and tries > 1:
                self._probe(key, tries - 1)

        self._node.threads.run_alone(lambda: self.dial(address, key, "probe")[0].close(), probed)

    # Connections that others dial.

    def _answer(self, hello: dict[str, Any]) -> dict[str, Any]:
        if not greetings.is_hello(hello):
            return {"refused": f"The hello is malformed. {_SAME_RAYLITE}"}
        head = self._node.head
        where = format_address(self.ip, self.port)
        if not hello["target"] and head is None:
            return {
                "refused": f"{where} is a node, not the head. Use the address {self.head_name}."
            }
        if hello["target"] not in (0, self.key):
            return {"refused": f"another raylite node answers at {where}"}
        is_dead = self.is_dead(hello["key"]) or (head is not None and head.is_dead(hello["key"]))
        if is_dead or hello["cluster"] not in ("", self.cluster_id):
            row = {} if head is None else head.nodes.get(hello["key"], {})
            if row.get("successor"):
                return {"key": self.key, "cluster": self.cluster_id, "drained": row["reason"]}
            reason = row.get("reason") or "the head has declared it dead"
            return {"refused": f"{_FENCED}{reason if is_dead else 'the head began a new cluster'}"}
        return {"key": self.key, "cluster": self.cluster_id}

    def _accepted(self, sock: socket.socket, hello: dict[str, Any]) -> None:
        if hello["purpose"] == "link":
            self.network.adopt(hello["key"], sock)
        elif hello["purpose"] == "fetch":
            self._node.transfers.serve(sock, hello["key"], hello["object"], hello["start"])
        elif hello["purpose"] == "check":
            self._node.threads.run_alone(partial(self._check_port, sock, hello))
        else:
            if hello["purpose"] == "vouch":
                self.heard(hello["key"])
            sock.close()

    def _check_port(self, sock: socket.socket, hello: dict[str, Any]) -> None:
        verdict = "."
        try:
            self.dial(tuple(hello["own_address"]), hello["key"], "probe")[0].close()
        except OSError as error:
            verdict = str(error)
        with sock, suppress(OSError):
            sock.settimeout(DIAL_S)
            sock.sendall(verdict.encode()[:4096])

    def _have_port_checked(self) -> str | None:
        sock, _ = self.dial(self.head_address, 0, "check", own_address=(self.ip, self.port))
        with sock:
            sock.settimeout(2 * DIAL_S)
            verdict = sock.recv(4096).decode(errors="replace")
        if verdict == ".":
            return None
        return (
            f"This node reaches the head at {self.head_name}, but the head "
            f"cannot reach this node at {format_address(self.ip, self.port)}. Give an address that "
            "other nodes can reach with --node-ip-address, or open a port in the firewall and "
            f"name it with --node-manager-port. The head says: {verdict}"
        )

    # The link to the head.

    def _tick(self) -> None:
        if self._is_closed:
            return
        self.loop.later(until_beat(TICK_S), self._tick)
        self.network.tick()
        if self.role == "head":
            return
        if not self.network.is_connected(self.head_key):
            self._seek_head()
            return
        if self._has_said_head_lost:
            self._node.report(None, "The head can be reached again.")
        self._head_lost_at = None
        self._has_said_head_lost = self._has_said_head_refuses = False

    def _seek_head(self) -> None:
        now = time.monotonic()
        self._head_lost_at = self._head_lost_at or now
        where, patience_s = self.head_name, _HEAD_PATIENCE_S[self.role]
        is_paused = self.head_key in self._debugged
        patience_s = _PAUSED_HEAD_PATIENCE_S if is_paused else patience_s
        is_patient = self._settings.get("outwaits_head")  # As a service must.
        if now - self._head_lost_at > patience_s and not is_patient:
            self._node.stop(f"the head at {where} could not be reached for {patience_s:.0f} s")
            return
        if now - self._head_lost_at > _HEAD_NOTICE_S and not (
            self._has_said_head_lost or is_paused
        ):
            self._has_said_head_lost = True
            limit = "" if is_patient else f", for up to {patience_s:.0f} s"
            self._node.report(
                None,
                f"The head at {where} cannot be reached. Running work goes on; what needs the head "
                f"or its node waits{limit}. If the head has died, start it again with the same "
                "command.",
            )
        if not self._is_dialling_head:
            self._is_dialling_head = True
            self._node.threads.run_alone(
                partial(self.dial, self.head_address, 0, "link"), self._head_dialled
            )

    def _head_dialled(self, result: Any, error: Exception | None) -> None:
        self._is_dialling_head = False
        refusal = getattr(error, "refusal", None) or ""
        if refusal.startswith(_FENCED):
            self._node.left(refusal.removeprefix(_FENCED), was_drained=False)
        elif getattr(error, "is_final", False) and not self._has_said_head_refuses:
            self._has_said_head_refuses = self._has_said_head_lost = True
            self._node.report(None, f"This node cannot go back to its head. {error}")
        if error is not None:
            return
        sock, answer = result
        if "drained" in answer:
            sock.close()
            self._node.left(answer["drained"], was_drained=True)
            return
        is_new, self.head_key = answer["key"] != self.head_key, answer["key"]
        self.network.adopt(self.head_key, sock)
        if is_new:
            self._node.agent.head_found(self.head_key)
