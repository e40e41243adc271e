"""Follows what an object waits for, from task to task and from node to node."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from raylite._core.cluster.cluster import Cluster
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Actor, ActorState, Kind, Member, Record, Task
from raylite._daemon.member.head_client import HeadClient
from raylite._daemon.observe.explanations import (
    awaited_by,
    describe_wait,
    is_running,
    is_surely_waiting,
    waits_for,
)
from raylite._protocol import messages

# The call to fail in order to break a deadlock: its node's key, and its id.
Victim = tuple[int, bytes]

_SHOWN_STEPS = 8
_FOLLOWED_STEPS = 20_000
_HOPS = 64
_ANSWER_S = 1.0


class Trace(NamedTuple):
    lines: list[str]
    blocked: list[bytes]  # The running tasks on the path, in order.
    is_certain: bool  # Each task on the path can go on only if the next task does.
    cycle_at: bytes | None  # The task that the path has led back to.
    victim: Victim | None  # The last call on the path that has not begun.


class Traces:
    def __init__(self, loop: Loop, cluster: Cluster, head: HeadClient) -> None:
        self._loop = loop
        self._cluster = cluster
        self._head = head
        self._bus = cluster.bus
        self._pending: dict[int, Callable[[Trace], None]] = {}
        self._count = 0
        self._bus.on(messages.FollowTrace, self._trace)
        self._bus.on(messages.TraceFinished, self._traced)

    def follow(
        self, object_id: bytes, done: Callable[[Trace], None], patience_s: float = _ANSWER_S
    ) -> None:
        self._count += 1
        self._pending[self._count] = done
        start = Trace([], [], True, None, None)
        trace, member = self._advance(self._bus.me.key, self._count, object_id, start, _HOPS)
        if member is not None:
            late = trace._replace(lines=[*trace.lines, f"The {member} has not answered yet."])
            self._loop.later(patience_s, partial(self._traced, member, self._count, late))

    def _trace(
        self,
        _: Member,
        asker: int,
        number: int,
        object_id: bytes,
        trace: messages.TraceFields,
        hops: int,
    ) -> None:
        self._advance(asker, number, object_id, Trace._make(trace), hops)

    def _traced(self, _: Member, number: int, trace: messages.TraceFields) -> None:
        if number in self._pending:
            self._pending.pop(number)(Trace._make(trace))

    def _advance(
        self, asker: int, number: int, object_id: bytes, trace: Trace, hops: int
    ) -> tuple[Trace, Member | None]:
        bus = self._bus
        trace, onward = self._walk(self._cluster.scheduler.objects.lookup(object_id), trace)
        if onward is None or not hops:
            bus.send(bus.member(asker), messages.TraceFinished(number, trace[:]))
            return trace, None
        bus.send(onward[0], messages.FollowTrace(asker, number, onward[1], trace[:], hops - 1))
        return trace, onward[0]

    def _walk(
        self, record: Record | None, trace: Trace
    ) -> tuple[Trace, tuple[Member, bytes] | None]:
        """Extend the trace by what this node knows, and say where to go on."""
        if record is None or not self._cluster.owner_of(record).facts:
            line = "The object is unknown to this node. It belongs to a session that has ended."
            return trace._replace(lines=trace.lines or [line]), None
        task = (
            record.attachment.constructor if isinstance(record.attachment, Actor) else record.task
        )
        if task is None:
            onward = self._owner_of(record)
            if onward is None and not trace.lines:
                trace = trace._replace(lines=[_describe_ready(record)])
            return trace, onward

        chain: dict[Task, None] = {}
        blocked, is_certain = list(trace.blocked), trace.is_certain
        while task is not None and task not in chain and len(chain) < _FOLLOWED_STEPS:
            blockers = waits_for(task)
            if is_running(task):
                if task.result.binary() in blocked:
                    break
                blocked.append(task.result.binary())
                is_certain &= is_surely_waiting(task) and len(awaited_by(task)) == 1
            is_certain &= len(blockers) < 2
            chain[task] = None
            task = next(iter(blockers), None)
        steps = list(chain)
        lines = trace.lines + self._describe(steps)
        waiting = [step for step in steps if step.executing_node is None and not is_running(step)]
        victim = (self._bus.me.key, waiting[-1].result.binary()) if waiting else trace.victim
        trace = Trace(lines, blocked, is_certain, None, victim)
        if task is None:
            return trace, self._onward(steps[-1])
        if len(chain) == _FOLLOWED_STEPS:
            return trace._replace(lines=[*lines, "The chain goes on from there."]), None
        lines.append("That is a cycle: these calls wait for each other.")
        return trace._replace(cycle_at=task.result.binary()), None

    def _describe(self, steps: list[Task]) -> list[str]:
        lines = [describe_wait(self._cluster, step) for step in steps[:_SHOWN_STEPS]]
        if len(steps) > _SHOWN_STEPS + 1:
            lines.append(f"{len(steps) - _SHOWN_STEPS - 1} more tasks wait, each for the next.")
        if len(steps) > _SHOWN_STEPS:
            lines.append(describe_wait(self._cluster, steps[-1]))
        return lines

    def _onward(self, task: Task) -> tuple[Member, bytes] | None:
        actor = task.actor
        if task.executing_node is not None:
            is_constructor = actor is not None and task.definition.kind == Kind.CONSTRUCTOR
            return task.executing_node, (
                actor.record if actor and is_constructor else task.result
            ).binary()
        if is_running(task):
            return next(map(self._owner_of, awaited_by(task)), None)
        for record in task.dependencies or ():
            if not record.is_ready:
                return self._owner_of(record)
        if actor is not None and task.definition.kind == Kind.METHOD:
            first = actor.away.first()
            if first is not None and first.executing_node is not None:
                return first.executing_node, first.result.binary()
            if actor.state == ActorState.STARTING:
                return self._owner_of(actor.record)
        return None

    def _owner_of(self, record: Record) -> tuple[Member, bytes] | None:
        owner = self._cluster.owner_of(record)
        if owner is self._bus.me and record.is_foreign and self._head.head is not None:
            owner = self._head.head  # The head supervises detached actors.
        is_known_here = record.is_ready or owner is self._bus.me or not owner.is_alive
        return None if is_known_here else (owner, record.binary())


def _describe_ready(record: Record) -> str:
    if not record.is_here:
        living = (f"the {member}" for member in record.locations or () if member.is_alive)
        where = next(living, "another node")
        return f"The object was made on {where}, and is copied here, or rebuilt, on demand."
    if record.stored is not None and record.stored.block is None:
        return "The object is ready. It is on disk, and is read back on demand."
    return f"The object is ready{', and is an error' if record.is_error else ''}."
