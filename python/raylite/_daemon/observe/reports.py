"""Gets reports and workers' output to the driver that they concern, on this node or another."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._base.limits import describe_failure
from raylite._core.scheduler.records import Job, Member, Process
from raylite._protocol.shutdown_log import ShutdownLog

if TYPE_CHECKING:
    from raylite._daemon.node import Node

_BEHIND_BYTES = 4 << 20
_SAME_REPORT_S = 600.0
_FLUSH_SILENCE_S = 10.0
_FLUSH_ANSWER_S = 1.0


class _Flush:
    """A driver is about to go, and waits for the last output of these nodes."""

    def __init__(self, members: set[Member]) -> None:
        self.members = members
        self.heard_at = time.monotonic()
        self.reply: Callable[[bool], None] | None = None


class Reports:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._bus = node.agent.bus
        self._unprinted_bytes: dict[Process | None, int] = {}  # By driver, or by a driver's node.
        self._withheld_receipts: list[tuple[Process, Member, int]] = []
        self._reported_at: dict[Any, float] = {}
        self._failed_at: dict[str, float] = {}
        self._flushes: dict[str, _Flush] = {}
        self._shutdown_log: ShutdownLog | None = None
        self._owners_job: Job | None = None
        self._bus.handlers.update(
            report=self._report_from_afar,
            output=self._output,
            printed=self.printed,
            flush_output=self._flush_output,
            output_flushed=self._output_flushed,
        )

    def report(self, job: Job | None, text: str, topic: Any = None) -> None:
        """Tell a job's driver, or this node's drivers. Of reports on one topic, one is enough."""
        self._node.output.log(text)
        self.report_unlogged(job, text, topic)

    def report_unlogged(self, job: Job | None, text: str, topic: Any = None) -> None:
        """For what is the program's own business, and not the node's."""
        if job is not None and "supervises" in job.settings:
            self._node.agent.ask_head(None, "note_submission", job.settings["supervises"], text)
        elif job is None or job.driver is None:
            self.tell_owner("report", text)
            for driver in self._node.drivers.processes():
                self._report_here(driver, text, topic)
        elif isinstance(job.driver, Member):
            self._bus.send(job.driver, ("report", job.settings["job_id"], text, topic))
        else:
            self._report_here(job.driver, text, topic)

    def report_failure(self, action: str, error: Exception) -> None:
        """Tell every driver that this node works for of a failure that no call will raise."""
        now, node = time.monotonic(), self._node
        if now - self._failed_at.get(action, -_SAME_REPORT_S) < _SAME_REPORT_S:
            return
        self._failed_at[action] = now
        text = describe_failure(f"{action} on the {node.agent.me}", error)
        self.report(None, text)
        for job_id, job in node.agent.jobs.items():
            if isinstance(job.driver, Member):
                self._bus.send(job.driver, ("report", job_id, text, None))

    def open_shutdown_log(self, owner: Process, fd: int) -> None:
        """The driver that started this node is closing its link, and will read this file."""
        self._shutdown_log, self._owners_job = ShutdownLog(fd), owner.job

    def tell_owner(self, *entry: Any) -> None:
        if self._shutdown_log is not None:
            self._shutdown_log.append(*entry)

    def forward(self, job: Job, label: str, where: str, is_stderr: bool, data: bytes) -> None:
        driver = job.driver
        if not job.settings["log_to_driver"]:
            return
        if job is self._owners_job:
            self.tell_owner("output", label, where, is_stderr, data)
            return
        if driver is None:
            return
        self._unprinted_bytes[driver] = self._unprinted_bytes.get(driver, 0) + len(data)
        if isinstance(driver, Member):
            where = f"{where}, ip={self._node.ip}"
            self._bus.send(
                driver, ("output", job.settings["job_id"], label, where, is_stderr, data)
            )
        else:
            self._node.outbox.notify(driver, "output", label, where, is_stderr, data)

    def is_behind(self, driver: Process | None) -> bool:
        return self._unprinted_bytes.get(driver, 0) > _BEHIND_BYTES

    def printed(self, driver: Process, size: int) -> None:
        self._unprinted_bytes[driver] -= size
        self._catch_up()

    def forget(self, driver: Process) -> None:
        self._unprinted_bytes.pop(driver, None)
        self._catch_up()
        for job_id in list(self._flushes) if isinstance(driver, Member) else ():
            self._output_flushed(driver, job_id)

    def flush(self, job_id: str) -> None:
        """Have every node send all that the job's workers have printed."""
        members = {each for each in self._node.agent.living() if each.facts["role"] != "driver"}
        members.add(self._bus.me)
        self._flushes[job_id] = _Flush(members)
        for member in members:
            self._bus.send(member, ("flush_output", job_id))
        self._node.loop.later(_FLUSH_ANSWER_S, partial(self._check_flush, job_id))

    def await_flush(self, job_id: str, reply: Callable[[bool], None]) -> None:
        """Reply soon, with whether the flush is over. So its driver can tell slow from stuck."""
        if job_id in self._flushes:
            self._flushes[job_id].reply = reply
        else:
            reply(True)

    def _driver(self, job_id: str) -> Process | None:
        job = self._node.agent.jobs.get(job_id)
        return None if job is None else job.driver

    def _report_from_afar(self, _: Member, job_id: str | None, text: str, topic: Any) -> None:
        if job_id is None:
            self.tell_owner("report", text)
        else:
            self._report_here(self._driver(job_id), text, topic)

    def _report_here(self, driver: Process | None, text: str, topic: Any) -> None:
        now = time.monotonic()
        self._reported_at = {
            k: at for k, at in self._reported_at.items() if now - at < _SAME_REPORT_S
        }
        if driver is not None and (topic is None or (driver, topic) not in self._reported_at):
            self._reported_at[driver, topic] = now
            self._node.outbox.notify(driver, "report", text)

    def _output(self, sender: Member, job_id: str, *line: Any) -> None:
        if job_id in self._flushes and sender in self._flushes[job_id].members:
            self._flushes[job_id].heard_at = time.monotonic()
        driver = self._driver(job_id)
        if driver is not None and driver.job is not None:
            self.forward(driver.job, *line)
        self._withheld_receipts.append((driver or sender, sender, len(line[-1])))
        self._catch_up()

    def _catch_up(self) -> None:
        receipts, self._withheld_receipts = self._withheld_receipts, []
        for driver, sender, size in receipts:
            if driver is not sender and self.is_behind(driver):
                self._withheld_receipts.append((driver, sender, size))
            else:
                self._bus.send(sender, ("printed", size))
        self._node.output.resume()

    def _flush_output(self, asker: Member, job_id: str) -> None:
        if job_id in self._node.agent.jobs:
            self._node.output.drain(self._node.agent.jobs[job_id])
        self._node.unread_errors.end_period(job_id)
        self._bus.send(asker, ("output_flushed", job_id))

    def _output_flushed(self, member: Any, job_id: str) -> None:
        if job_id in self._flushes:
            self._flushes[job_id].members.discard(member)
            if not self._flushes[job_id].members:
                _answer(self._flushes.pop(job_id), True)

    def _check_flush(self, job_id: str) -> None:
        if (flush := self._flushes.get(job_id)) is None:
            return
        if time.monotonic() - flush.heard_at < _FLUSH_SILENCE_S:
            _answer(flush, False)
            self._node.loop.later(_FLUSH_ANSWER_S, partial(self._check_flush, job_id))
            return
        for member in list(flush.members):
            text = (
                f"The {member} has been silent for {_FLUSH_SILENCE_S:g} s, so the last output of "
                "its workers may be missing here. `raylite logs` shows it once the node answers."
            )
            self._report_here(self._driver(job_id), text, None)
            self._output_flushed(member, job_id)


def _answer(flush: _Flush, is_over: bool) -> None:
    reply, flush.reply = flush.reply, None
    if reply is not None:
        reply(is_over)
