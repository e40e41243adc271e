"""For `raylite doctor`: the findings on this node's machine, and which nodes it can dial."""

from __future__ import annotations

import time
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._base.addresses import format_address
from raylite._base.checkup import Machine, examine
from raylite._base.limits import describe_failure

if TYPE_CHECKING:
    from raylite._daemon.cluster_requests import Later, Reply
    from raylite._daemon.node import Node

_DIALS_AT_ONCE = 32


def answer(node: Node, part: str, patience_s: float) -> Later | None:
    if node.role == "driver":
        return None
    return partial(_examine, node) if part == "machine" else _Dials(node, patience_s).start


def _examine(node: Node, reply: Any) -> None:
    resources = node.agent.me.facts["resources"]
    machine = Machine(node.session.spill, resources["CPU"], node.store.capacity_bytes)
    now = time.time()

    def done(findings: Any, error: Exception | None) -> None:
        if error is None:
            reply({"findings": [tuple(each) for each in findings], "time": now})
        else:
            reply(None, f"failed. {describe_failure('check its machine', error)}")

    node.threads.run_alone(partial(examine, machine), done)


class _Dials:
    """Each is a whole handshake on a new connection, whatever links are open already."""

    def __init__(self, node: Node, patience_s: float) -> None:
        self._node = node
        self._patience_s = patience_s
        others = (m for m in node.agent.living() if m is not node.agent.me and m.facts["port"])
        self._waiting = deque(others)
        self._open_count = 0
        self._outcomes: dict[str, dict[str, Any]] = {}  # By node id. Those not tried are left out.
        self._reply: Reply | None = None

    def start(self, reply: Reply) -> None:
        self._reply = reply
        self._node.loop.later(self._patience_s, self._finish)
        self._go_on()

    def _go_on(self) -> None:
        membership = self._node.membership
        while membership and self._waiting and self._open_count < _DIALS_AT_ONCE:
            member = self._waiting.popleft()
            if (address := membership.address_of(member.key)) is not None:
                outcome = self._outcomes[member.facts["node_id"]] = {
                    "address": format_address(*address),
                    "problem": "connecting timed out",
                }
                self._open_count += 1
                dial = partial(membership.dial, address, member.key, "probe")
                self._node.threads.run_alone(dial, partial(self._dialled, outcome))
        if not self._open_count:
            self._finish()

    def _dialled(self, outcome: dict[str, Any], result: Any, error: Exception | None) -> None:
        self._open_count -= 1
        if error is None:
            result[0].close()
        outcome["problem"] = error and _cause(error)
        self._go_on()

    def _finish(self) -> None:
        self._waiting.clear()
        reply, self._reply = self._reply, None
        if reply is not None:
            reply(self._outcomes)


def _cause(error: Exception) -> str:
    """A handshake's error names both sides, then the cause, then a remedy for joining."""
    return getattr(error, "refusal", None) or str(error).split(": ", 1)[-1].partition(". ")[0]
