"""The end of a daemon that joined a cluster for one program, on a machine with no node.

The daemon drains its own node. While an object or a call would otherwise be lost, the drain has no
time limit. The program waits meanwhile, and is told what it waits for.
"""

from __future__ import annotations

import os
import time
from itertools import islice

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
_IDLE_LIMIT_S = 6.0  # The time limit of a drain that would save nothing.
_SAMPLED = 10_000  # How many objects and calls are looked at, to describe what would be lost.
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
        self._loses_nothing = False
        now = time.monotonic()
        self._idle_until, self._quiet_until = now + _IDLE_LIMIT_S, now + _QUIET_S
        agent.drain.request(agent.bus.me, True, self._conclude)
        loop.later(_CHECK_S, self._check)

    def publish_losses(self) -> str:
        """Tell the program what would be lost if the daemon ended now, and return that text."""
        losses = "" if self._loses_nothing else self._describe_losses()
        self._reports.tell_owner("losses", losses)
        return losses

    def _conclude(self, failure: str | None) -> None:
        self._loses_nothing = failure is None
        self._lifetime.stop(_REASON if failure is None else f"its drain failed. {failure}")

    def _check(self) -> None:
        now, has_lost_head = time.monotonic(), self._head_link.is_lost
        losses = self.publish_losses()
        if losses and has_lost_head and not self._agent.cluster.supervision.has_used_others:
            # The references almost surely belong to the job's own workers, which only the head can
            # end.
            self._reports.problem(
                None, f"The head does not answer, so it cannot take over {losses}."
            )
            self._conclude(None)
        elif not losses and (has_lost_head or now > self._idle_until):
            self._conclude(None)
        else:
            if losses and now > self._quiet_until:
                self._quiet_until = now + _REPEAT_S
                self._report_wait(losses)
            self._loop.later(_CHECK_S, self._check)

    def _report_wait(self, losses: str) -> None:
        self._reports.problem(
            None,
            f"Waiting for the cluster to take over {losses}. After Ctrl-C, that goes on for as "
            f"long as this program's daemon (pid {os.getpid()}) runs.",
        )
        # The drain's last step is a write to the head's journal, so an outage would explain the
        # wait.
        if (head := self._agent.head.head) is not None:
            self._agent.bus.send(head, messages.ReportOutage())

    def _describe_losses(self) -> str:
        agent, objects = self._agent, self._agent.cluster.scheduler.objects
        members = agent.bus.living()
        limit = _SAMPLED // len(members) + 1
        referenced = {each for member in members for each in member.referenced_ids(limit)}
        is_sample = any(member.references.count > limit for member in members)
        records = [each for each in map(objects.lookup, referenced) if each and _is_users(each)]
        calls = {
            task.definition.name
            for task in islice(agent.drain.open_tasks(), _SAMPLED)
            if task.actor is not None and not can_be_left(task)
            if task.definition.kind == Kind.METHOD or task.definition.description["is_detached"]
        }
        parts = []
        if records:
            size = format_bytes(sum(each.value_bytes for each in records))
            parts.append(
                f"{'at least ' * is_sample}{len(records)} of this program's objects ({size}), "
                "which others reference"
            )
        if calls:
            parts.append(f"its calls of {', '.join(f'{name}()' for name in sorted(calls)[:5])}")
        return ", and ".join(parts)


def _is_users(record: Record) -> bool:
    return not (record.is_foreign or record.attachment or record.producer_label is CODE)
