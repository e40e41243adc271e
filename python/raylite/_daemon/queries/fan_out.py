"""Puts a client's query to one node or all, gathers the replies, and answers for this node."""

from __future__ import annotations

import time
import traceback
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

from raylite._core.cluster.bus import MessageBus
from raylite._core.node.loop import Loop, Timer
from raylite._core.scheduler.records import Member, Process
from raylite._core.wire.messages import Dispatcher, kinds_of
from raylite._daemon.log import Log
from raylite._protocol import messages, requests
from raylite._protocol.queries import StateQuery
from raylite._protocol.requests import Later, Reply

_SLICE_S = 0.001
_LONGEST_WALK_S = 60.0

_Answers = tuple[dict[str, Any], dict[str, str]]
StackListener = Callable[[Process, list[dict[str, Any]]], None]


class Unanswerable(NamedTuple):
    """A handler replies with this if it has failed."""

    problem: str  # The rest of a sentence whose subject is the node.


class _OpenQuery(NamedTuple):
    awaited: set[Member]
    values: dict[str, Any]  # By node id.
    gaps: dict[str, str]  # By node id: why that node has given no value.
    timer: Timer
    reply: Reply[_Answers]


class StateQueries:
    def __init__(
        self,
        loop: Loop,
        bus: MessageBus,
        log: Log,
        add_handlers: Callable[[Dispatcher[Member]], None],
    ) -> None:
        """`add_handlers` runs when the first query comes, so the handlers are imported late."""
        self.stack_listeners: set[StackListener] = set()
        self._loop = loop
        self._bus = bus
        self._log = log
        self._add_handlers = add_handlers
        self._handlers: Dispatcher[Member] = Dispatcher()
        self._open: dict[int, _OpenQuery] = {}
        # The long answers under way, each with the time at which it is given up.
        self._walks: deque[tuple[Generator[None, None, Any], Reply[Any], float]] = deque()
        self._count = 0
        bus.on(messages.Query, self._answer)
        bus.on(messages.QueryReply, self._note)

    def serve(self, dispatcher: Dispatcher[Process]) -> None:
        dispatcher.on(
            requests.RunQuery,
            lambda _, query, node_id, timeout_s: partial(self._ask, query, node_id, timeout_s),
        )
        dispatcher.on(requests.ReportStacks, self._stacks_reported)

    def member_died(self, member: Member) -> None:
        for number in list(self._open):
            self._note(member, number, None, f"is dead: {member.reason}.")

    def in_slices(self, steps: Generator[None, None, Any]) -> Later[Any]:
        """Answer with what `steps` returns. Wherever it yields, the scheduler may take a turn."""

        def start(reply: Reply[Any]) -> None:
            self._walks.append((steps, reply, time.monotonic() + _LONGEST_WALK_S))
            if len(self._walks) == 1:
                self._advance()

        return start

    def _advance(self) -> None:
        """Give one slice to one walk, so that many queries cost the node no more than one does."""
        steps, reply, give_up_at = self._walks.popleft()
        deadline = time.monotonic() + _SLICE_S
        try:
            while time.monotonic() < deadline:
                next(steps)
        except StopIteration as end:
            reply(end.value)
        except Exception as error:
            reply(self._failure(error))
        else:
            if deadline < give_up_at:
                self._walks.append((steps, reply, give_up_at))
            else:
                reply(Unanswerable(f"has too many records to search in {_LONGEST_WALK_S:g} s."))
        if self._walks:
            self._loop.later(_SLICE_S, self._advance)

    def _ask(
        self, query: tuple[Any, ...], node_id: str | None, timeout_s: float, reply: Reply[_Answers]
    ) -> None:
        members = {each for each in self._bus.living() if node_id in (None, each.facts["node_id"])}
        if not members:
            reply(({}, {str(node_id): f"There is no living node {node_id}."}))
            return
        self._count += 1
        timer = self._loop.later(timeout_s, partial(self._expire, self._count, timeout_s))
        self._open[self._count] = _OpenQuery(members, {}, {}, timer, reply)
        for member in members:
            self._bus.send(member, messages.Query(self._count, query))

    def _answer(self, asker: Member, number: int, query: tuple[Any, ...]) -> None:
        def reply(value: Any) -> None:
            if isinstance(value, Unanswerable):
                self._bus.send(asker, messages.QueryReply(number, None, value.problem))
            else:
                self._bus.send(asker, messages.QueryReply(number, value, None))

        # A failure in a query's handler must never end the node.
        try:
            if not self._handlers.kinds:
                self._add_handlers(self._handlers)
                assert self._handlers.kinds == kinds_of(StateQuery), "a query has no handler"
            value = self._handlers.dispatch(asker, query)
            if callable(value):
                value(reply)
            else:
                reply(value)
        except Exception as error:
            reply(self._failure(error))

    def _failure(self, error: Exception) -> Unanswerable:
        self._log.write(traceback.format_exc())
        return Unanswerable(f"could not answer: {error!r}. Its daemon's log has more.")

    def _note(self, member: Member, number: int, value: Any, problem: str | None) -> None:
        query = self._open.get(number)
        if query is None or member not in query.awaited:
            return
        query.awaited.remove(member)
        if problem is None:
            query.values[member.facts["node_id"]] = value
        else:
            query.gaps[member.facts["node_id"]] = f"The {member} {problem}"
        if not query.awaited:
            del self._open[number]
            query.timer.cancel()
            query.reply((query.values, query.gaps))

    def _expire(self, number: int, timeout_s: float) -> None:
        problem = f"did not answer in {timeout_s:g} s. It may be stopped, overloaded or cut off."
        for member in list(self._open[number].awaited):
            self._note(member, number, None, problem)

    def _stacks_reported(self, process: Process, threads: list[dict[str, Any]]) -> None:
        for listener in self.stack_listeners:
            listener(process, threads)
