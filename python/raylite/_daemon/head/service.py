"""Answers nodes' requests, and only with what the journal has stored.

During an outage of the journal, changes wait, and reads are answered from the stored tables.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from raylite._core.cluster.bus import MessageBus
from raylite._core.scheduler.records import Member
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.head.journal import Journal
from raylite._daemon.head.roster import Roster
from raylite._daemon.head.tables import Answers
from raylite._protocol import messages, requests

_Wire = tuple[Any, ...]

# The requests that change nothing.
_READS = {
    *(requests.KvGet, requests.KvList, messages.FindName, messages.ListNames),
    *(requests.GetGroup, requests.ListGroups, requests.FindGroup, requests.AwaitGroup),
    *(requests.GetSubmission, requests.ListSubmissions, messages.DescribeNode),
    *(messages.GetPackage, messages.Sync, requests.ReadDocuments),
}
_NOT_REPEATABLE = {
    *(requests.KvPut, requests.KvDelete, requests.StopSubmission, requests.DeleteSubmission)
}
# A job that has filled the journal's disk must be able to stop, so this answer does not wait for
# the journal. A later head accepts the job's end even if the request to stop was lost.
_ANSWERED_AT_ONCE = {requests.AwaitStop}


class Service:
    def __init__(
        self,
        bus: MessageBus,
        journal: Journal,
        roster: Roster,
        serve_stored: Callable[[Dispatcher[Member]], None],
    ) -> None:
        """`serve_stored` adds handlers that read the tables as the journal has them."""
        self.requests: Dispatcher[Member] = Dispatcher()
        self._bus = bus
        self._journal = journal
        self._roster = roster
        self._serve_stored = serve_stored
        # The handlers that read the stored tables, and the commit count at which they were made.
        self._stored: tuple[int, Dispatcher[Member]] | None = None
        self._answers = Answers(journal)
        self._open_reads: dict[tuple[Member, int], _Wire] = {}
        bus.on(messages.Ask, self._ask)

    def answer_open_reads(self) -> None:
        """Answer the reads that began to wait for the journal before its outage was known."""
        reads, self._open_reads = self._open_reads, {}
        for (node, number), request in reads.items():
            self._answer_from_stored(node, number, request)

    def _ask(self, node: Member, number: int, request: _Wire) -> None:
        if node.key not in self._roster.registered:
            # The sender has been declared dead, and the head's own node has yet to fence it.
            return
        kind = self.requests.kinds[request[0]]
        if kind in _READS:
            if self._journal.outage and self._answer_from_stored(node, number, request):
                return
            self._open_reads[node, number] = request
        reply = partial(self._reply, node, number, request[0])
        handle = partial(self.requests.dispatch, node, request)
        value = self._answers.once(node, number, handle) if kind in _NOT_REPEATABLE else handle()
        if callable(value):
            self._open_reads.pop((node, number), None)
            value(reply)
        else:
            reply(value)

    def _reply(self, node: Member, number: int, name: str, value: Any) -> None:
        def deliver() -> None:
            self._open_reads.pop((node, number), None)
            self._bus.send(node, messages.Answer(number, (name, value)))

        if node.key not in self._roster.registered:
            return
        if self.requests.kinds[name] in _ANSWERED_AT_ONCE:
            deliver()
        else:
            self._journal.after_commit(deliver)

    def _answer_from_stored(self, node: Member, number: int, request: _Wire) -> bool:
        """Answer a read from the stored tables, or return False if the answer must wait.

        The ordinary answer may follow later. A node ignores a second answer.
        """
        if self._stored is None or self._stored[0] != self._journal.commit_count:
            self._stored = self._journal.commit_count, Dispatcher()
            self._serve_stored(self._stored[1])
        # The other reads need no stored table: packages are named by their content, and views and
        # documents are not journalled.
        handlers = self._stored[1] if request[0] in self._stored[1].kinds else self.requests
        value = handlers.dispatch(node, request)
        if not callable(value):
            self._bus.send(node, messages.Answer(number, (request[0], value)))
        return not callable(value)
