"""Puts a client's question to one node or all, and gathers what they answer in time."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from raylite._core.node.loop import Timer
    from raylite._core.scheduler.records import Member
    from raylite._daemon.node import Node


class _Inquiry(NamedTuple):
    awaited: set[Member]
    values: dict[str, Any]  # By node id.
    gaps: dict[str, str]  # Likewise: why there is no value.
    timer: Timer
    reply: Callable[[Any], None]


class Inquiries:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._bus = node.agent.bus
        self._open: dict[int, _Inquiry] = {}
        self._count = 0
        self._bus.handlers.update(inquire=self._answer, inquired=self._note)

    def ask(
        self,
        topic: str,
        arguments: tuple[Any, ...],
        node_id: str | None,
        timeout_s: float,
        reply: Callable[[Any], None],
    ) -> None:
        members = {m for m in self._node.agent.living() if node_id in (None, m.facts["node_id"])}
        if not members:
            reply(({}, {node_id: f"There is no living node {node_id}."}))
            return
        self._count += 1
        timer = self._node.loop.later(timeout_s, partial(self._expire, self._count, timeout_s))
        self._open[self._count] = _Inquiry(members, {}, {}, timer, reply)
        for member in members:
            self._bus.send(member, ("inquire", self._count, topic, arguments))

    def member_died(self, member: Member) -> None:
        for number in list(self._open):
            self._note(member, number, None, f"is dead: {member.reason}.")

    def _answer(self, asker: Member, number: int, topic: str, arguments: tuple[Any, ...]) -> None:
        def reply(value: Any, problem: str | None = None) -> None:
            self._bus.send(asker, ("inquired", number, value, problem))

        # Looking at a node must never end it.
        try:
            value = import_module(f"raylite._daemon.observe.queries.{topic}").answer(
                self._node, *arguments
            )
            if callable(value):
                value(reply)
            else:
                reply(value)
        except Exception as error:
            self._node.output.log(traceback.format_exc())
            reply(None, f"could not describe its {topic}: {error!r}. Its daemon's log has more.")

    def _note(self, member: Member, number: int, value: Any, problem: str | None) -> None:
        inquiry = self._open.get(number)
        if inquiry is None or member not in inquiry.awaited:
            return
        inquiry.awaited.remove(member)
        if problem is None:
            inquiry.values[member.facts["node_id"]] = value
        else:
            inquiry.gaps[member.facts["node_id"]] = f"The {member} {problem}"
        if not inquiry.awaited:
            del self._open[number]
            inquiry.timer.cancel()
            inquiry.reply((inquiry.values, inquiry.gaps))

    def _expire(self, number: int, timeout_s: float) -> None:
        problem = f"did not answer in {timeout_s:g} s. It may be stopped, overloaded or cut off."
        for member in list(self._open[number].awaited):
            self._note(member, number, None, problem)
