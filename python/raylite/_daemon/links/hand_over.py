"""The end of a daemon that joined a cluster for one program, on a machine with no node.

It drains itself, for as long as that takes while anything would otherwise be lost. The program
waits meanwhile, and is told what for.
"""

from __future__ import annotations

import os
import time

from raylite._base.memory import format_bytes
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Kind, Record
from raylite._core.scheduler.scheduler import CODE
from raylite._daemon.lifetime import Lifetime
from raylite._daemon.links.head_link import HeadLink
from raylite._daemon.member.agent import Agent
from raylite._daemon.member.drain import can_be_left
from raylite._daemon.observe.reports import Reports
from raylite._protocol import messages

_CHECK_S = 0.25
_QUIET_S = 2.0
_REPEAT_S = 30.0
_IDLE_LIMIT_S = 6.0  # For a drain that would save nothing.
_REASON = "its driver has gone"


class HandOver:
    def __init__(
        self, loop: Loop, agent: Agent, head_link: HeadLink, reports: Reports, lifetime: Lifetime
    ) -> None:
        self._loop = loop
        self._agent = agent
        self._head_link = head_link
        self._reports = reports
        self._lifetime = lifetime
        self._has_nothing_at_stake = False
        now = time.monotonic()
        self._idle_until, self._quiet_until = now + _IDLE_LIMIT_S, now + _QUIET_S
        agent.drain.request(agent.bus.me, True, self._conclude)
        loop.later(_CHECK_S, self._check)

    def publish_stake(self) -> str:
        """Tell the program what would be lost if the daemon ended now, and return that."""
        stake = "" if self._has_nothing_at_stake else self._describe_stake()
        self._reports.tell_owner("at_stake", stake)
        return stake

    def _conclude(self, failure: str | None) -> None:
        self._has_nothing_at_stake = failure is None
        self._lifetime.stop(_REASON if failure is None else f"its drain failed. {failure}")

    def _check(self) -> None:
        now, has_lost_head, stake = time.monotonic(), self._head_link.is_lost, self.publish_stake()
        if stake and has_lost_head and not self._agent.cluster.supervision.has_used_others:
            # The holders are almost surely the job's own workers, which only the head can end.
            self._reports.problem(
                None, f"The head does not answer, so it cannot take over {stake}."
            )
            self._conclude(None)
        elif not stake and (has_lost_head or now > self._idle_until):
            self._conclude(None)
        else:
            if stake and now > self._quiet_until:
                self._quiet_until = now + _REPEAT_S
                self._report_wait(stake)
            self._loop.later(_CHECK_S, self._check)

    def _report_wait(self, stake: str) -> None:
        self._reports.problem(
            None,
            f"Waiting for the cluster to take over {stake}. After Ctrl-C, that goes on for as long "
            f"as this program's daemon (pid {os.getpid()}) runs.",
        )
        if (head := self._agent.head.head) is not None:  # The drain ends in the head's journal.
            self._agent.bus.send(head, messages.ReportOutage())

    def _describe_stake(self) -> str:
        agent, objects = self._agent, self._agent.cluster.scheduler.objects
        held = {object_id for member in agent.bus.living() for object_id in member.referenced_ids()}
        records = [each for each in map(objects.lookup, held) if each and _is_users(each)]
        calls = {
            task.definition.name
            for task in agent.drain.open_tasks()
            if task.actor is not None and not can_be_left(task)
            if task.definition.kind == Kind.METHOD or task.definition.description["is_detached"]
        }
        parts = []
        if records:
            size = format_bytes(sum(map(_size, records)))
            parts.append(f"{len(records)} of this program's objects ({size}), which others hold")
        if calls:
            parts.append(f"its calls of {', '.join(f'{name}()' for name in sorted(calls)[:5])}")
        return ", and ".join(parts)


def _is_users(record: Record) -> bool:
    return not (record.is_foreign or record.attachment or record.producer_label is CODE)


def _size(record: Record) -> int:
    if record.data is not None:
        return len(record.data)
    return record.size if record.blob is None else record.blob.size
