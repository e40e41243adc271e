"""The head's role: the cluster's cold tables, and the only say in whether a node is dead.

No task passes through here. Whatever the head says of its tables, it has first stored in its
journal. During an outage of that, changes wait, and questions are answered from what is stored.
It has no I/O and no clock of its own, so it runs in the simulation too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from raylite._daemon.head.detached import DetachedActors
from raylite._daemon.head.documents import Documents
from raylite._daemon.head.groups import Groups
from raylite._daemon.head.packages import Packages
from raylite._daemon.head.stored import READS, StoredTables
from raylite._daemon.head.submissions import Submissions
from raylite._daemon.head.tables import Answers, KeyValues, Names

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member
    from raylite._daemon.head.journal import Journal
    from raylite._daemon.member.agent import Agent

_LONGEST_TICK_S = 0.5  # A longer one means that the head itself was stopped.
_HANGUP_GRACE_S = 2.0
_ADMISSION_S = 5.0  # For which a node waits to join during an outage, before it is told why.
# Each view goes to each node. Past this many such copies in a tick, views wait for their turn.
_VIEW_COPIES_PER_TICK = 10_000
_REMEMBERED_JOBS = 10_000
_NOT_REPEATABLE = "kv_put", "kv_delete", "stop_submission", "delete_submission"
# A job that has filled the journal's disk must be able to stop. Any head accepts its end.
_ANSWERED_AT_ONCE = ("await_stop",)
_STRANGER = {
    "facts": {},
    "reason": "this cluster has never had such a node",
    "successor": 0,
    "is_forgotten": True,
}


def restore_head(agent: Agent, journal: Journal, node_timeout_s: float) -> Head:
    """Rows in Redis have no checksum, and others can write there, so any of them may be wrong."""
    try:
        return Head(agent, journal, node_timeout_s)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise OSError(
            f"The head's journal has an entry that this raylite cannot use ({error!r:.200}). "
            "Restore a backup, start the raylite that wrote it, or remove the journal to start an "
            "empty cluster."
        ) from error


class Head:
    def __init__(self, agent: Agent, journal: Journal, node_timeout_s: float) -> None:
        self.agent = agent
        self.journal = journal
        self.views: dict[int, dict[str, Any]] = {}
        self.nodes: dict[int, dict[str, Any]] = {
            int(key): row for key, row in journal.tables.get("nodes", {}).items()
        }
        self._bus = agent.bus
        self._node_timeout_s = node_timeout_s
        self.longest_tick_s = min(_LONGEST_TICK_S, node_timeout_s / 4)
        self._jobs = {key.decode(): node for key, node in journal.tables.get("jobs", {}).items()}
        self._ended_jobs: deque[str] = deque(maxlen=_REMEMBERED_JOBS)
        self._registered: dict[int, Member] = {}
        self._joining_s: dict[int, float] = {}  # For those of them that have had no welcome yet.
        self._open_reads: dict[tuple[Member, int], tuple[str, tuple[Any, ...]]] = {}
        self._stored: StoredTables | None = None
        self._silence_s = {key: 0.0 for key, row in self.nodes.items() if row["reason"] is None}
        self._hangup_s: dict[int, float] = {}  # The time left for a node to dial again.
        self._new_views: dict[int, dict[str, Any]] = {}
        # For each dead node whose holds still stand: the nodes that have yet to fence it.
        self._unfenced = {
            key: set(self._silence_s)
            for key, row in self.nodes.items()
            if row["reason"] is not None and not row["is_forgotten"]
        }
        self._visitors: set[int] = set()  # Drivers' nodes that have left nothing to be named for.
        self.names = Names(journal)
        self.groups = Groups(self, journal)
        self.submissions = Submissions(self, journal)
        self.detached = DetachedActors(self, set(self._silence_s))
        self.packages = Packages(journal, lambda: self._jobs.keys() | self.detached.job_ids())
        self._answers = Answers(journal)
        key_values, documents = KeyValues(journal), Documents()
        self._bus.handlers["document"] = documents.publish
        self._handlers: dict[str, Callable[..., Any]] = {
            "describe_node": lambda _, key: self.nodes.get(key, _STRANGER),
            "fenced": self._fenced,
            "leave": self._leave,
            "start_job": self._start_job,
            "end_job": lambda _, job_id: self._end_job(job_id, is_final=True),
            "forward": lambda node, message: self._bus.receive(node.key, [message]),
            "sync": self._sync,
            "read_documents": documents.read,
            **self.names.handlers(),
            **self.groups.handlers(),
            **self.detached.handlers(),
            **self.packages.handlers(),
            **self.submissions.handlers(),
            **key_values.handlers(),
        }
        self._bus.handlers.update(
            register=self._register, ask=self._ask, view=self._view, prepared=self.groups.prepared
        )
        self._bus.handlers["report_outage"] = self._report_outage
        journal.purge()  # The last head may have ended before it could.
        for key in list(self._silence_s):
            if self.nodes[key]["facts"]["role"] == "head":
                self.declare_dead(key, "it was the head, and the head was restarted")

    def close(self) -> None:
        """Record nothing more. The end of this node's own work must not reach the tables."""
        self.agent.on_actor_change = None
        self._registered.clear()
        self._joining_s.clear()
        self._silence_s.clear()
        self._hangup_s.clear()

    def is_dead(self, key: int) -> bool:
        return key in self.nodes and self.nodes[key]["reason"] is not None

    def send(self, key: int, *message: Any) -> None:
        """Send a node a message, once all that has been written so far is safe."""
        if key in self._registered:
            self.journal.after_commit(partial(self._deliver, self._registered[key], message))

    def _deliver(self, node: Member, message: tuple[Any, ...]) -> None:
        self._bus.send(node, message)

    def announce(self, *message: Any) -> None:
        # This node last: once it has fenced a node, it sends that one nothing more.
        for key in sorted(self._registered, key=self.agent.me.key.__eq__):
            self.send(key, *message)

    def _announce_now(self, *message: Any) -> None:
        """For what no restart of the head can undo. A welcome has what its node missed."""
        for key, node in self._registered.items():
            if key not in self._joining_s:
                self._deliver(node, message)

    def report(self, text: str) -> None:
        """Tell every driver in the cluster, at once."""
        for job_id, key in self._jobs.items():
            if key in self._registered:
                self._deliver(self._registered[key], ("report", job_id, text, None))

    def heard(self, key: int) -> None:
        if key in self._silence_s:
            self._silence_s[key] = 0.0
            self._hangup_s.pop(key, None)

    def hung_up(self, key: int) -> None:
        """A node that has no port to try has closed its link. If it lives, it will dial again."""
        if key in self._silence_s:
            self._hangup_s[key] = _HANGUP_GRACE_S

    def tick(self, elapsed_s: float) -> None:
        self.heard(self.agent.me.key)
        elapsed_s = min(elapsed_s, self.longest_tick_s)
        for key in list(self._hangup_s):
            self._hangup_s[key] -= elapsed_s
            if self._hangup_s[key] < 0:
                self.declare_dead(key, "it closed its link, so its daemon was probably killed")
        for key in list(self._silence_s):
            self._silence_s[key] += elapsed_s
            if self._silence_s[key] > self._node_timeout_s:
                self.declare_dead(
                    key,
                    f"the head heard nothing from it for {self._node_timeout_s:g} s. Its machine "
                    "may be off, overloaded or cut off (--node-timeout sets the limit)",
                )
        self.groups.tick(has_news=bool(self._new_views))
        self.packages.tick(elapsed_s)
        self.submissions.tick(elapsed_s)
        self._spread_views()
        self.journal.tick(elapsed_s)
        if self.journal.outage is not None:
            self._ride_out(elapsed_s)

    def _ride_out(self, elapsed_s: float) -> None:
        """Attend to those who began to wait for the journal before its outage was known."""
        reads, self._open_reads = self._open_reads, {}
        for (node, number), question in reads.items():
            self._answer_from_stored(node, number, *question)
        for key, waited_s in list(self._joining_s.items()):
            node = self._registered[key]
            self._joining_s[key] += elapsed_s
            if self.nodes[key]["facts"].get("is_onlooker"):
                # It leaves nothing behind, so the next head need not know of it.
                self._welcome(node, {**self._stored_tables().nodes, key: self.nodes[key]}, [])
            elif waited_s <= _ADMISSION_S < waited_s + elapsed_s:
                self._deliver(node, ("not_admitted", self.journal.outage))

    def _stored_tables(self) -> StoredTables:
        if self._stored is None or self._stored.commit_count != self.journal.commit_count:
            self._stored = StoredTables(self)
        return self._stored

    def _answer_from_stored(
        self, node: Member, number: int, name: str, arguments: tuple[Any, ...]
    ) -> bool:
        """Return False if the answer must wait. A node ignores a second answer."""
        value = self._stored_tables().handlers.get(name, self._handlers[name])(node, *arguments)
        if not callable(value):
            self._deliver(node, ("answer", number, value))
        return not callable(value)

    def is_pressed(self) -> bool:
        """Whether something waits for the next ticks."""
        return bool(self._hangup_s or self._new_views) or self.groups.has_unplaced()

    def declare_dead(self, key: int, reason: str, successor: int = 0) -> None:
        if self._silence_s.pop(key, None) is None:
            return
        self._write_node(key, reason=reason, successor=successor)
        for table in (self._registered, self.views, self._new_views, self._hangup_s):
            table.pop(key, None)
        self._joining_s.pop(key, None)
        self._unfenced[key] = set(self._silence_s)
        for dead in list(self._unfenced):
            self._count_fence(key, dead)
        self.names.node_died(key)
        self.groups.node_died(key)
        self.submissions.node_died(key, reason)
        for job_id in [job_id for job_id, node in self._jobs.items() if node == key]:
            self._end_job(job_id)
        self.detached.node_settled(key)

    def end_supervisor(self, object_id: bytes, job_id: str) -> None:
        self.detached.end(object_id, "the job that it supervised has ended.")
        self._end_job(job_id)

    def _write_node(self, key: int, **changes: Any) -> None:
        row = self.nodes[key] = {**self.nodes.get(key, {}), **changes}
        self.journal.set("nodes", b"%d" % key, row)
        self.announce("node", key, row)

    def _register(self, node: Member, facts: dict[str, Any], bundles: list[Any]) -> None:
        if self.is_dead(node.key):
            return
        self._write_node(node.key, facts=facts, reason=None, successor=0, is_forgotten=False)
        self._registered[node.key] = node
        self._silence_s[node.key] = 0.0
        self._joining_s[node.key] = 0.0
        tables = dict(self.nodes), self.groups.removed_ids()
        self.journal.after_commit(partial(self._welcome, node, *tables))
        self.groups.node_registered(node.key, bundles)

    def _welcome(self, node: Member, nodes: dict[int, Any], removed_groups: list[bytes]) -> None:
        self._joining_s.pop(node.key, None)
        snapshot = {
            "nodes": nodes,
            "views": dict(self.views),
            "removed_groups": removed_groups,
            "ended_jobs": list(self._ended_jobs),
        }
        self._deliver(node, ("welcome", snapshot))

    def _ask(self, node: Member, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        if node.key not in self._registered:
            return  # It has been declared dead, and this node has yet to hear of that itself.
        if name in READS:
            if self.journal.outage and self._answer_from_stored(node, number, name, arguments):
                return
            self._open_reads[node, number] = name, arguments
        reply = partial(self._reply, node, number, name)
        request = partial(self._handlers[name], node, *arguments)
        value = self._answers.once(node, number, request) if name in _NOT_REPEATABLE else request()
        if callable(value):
            self._open_reads.pop((node, number), None)
            value(reply)
        else:
            reply(value)

    def _reply(self, node: Member, number: int, name: str, value: Any) -> None:
        def deliver() -> None:
            self._open_reads.pop((node, number), None)
            self._deliver(node, ("answer", number, value))

        if node.key not in self._registered:
            return
        if name in _ANSWERED_AT_ONCE:
            deliver()
        else:
            self.journal.after_commit(deliver)

    def _view(self, node: Member, view: dict[str, Any]) -> None:
        if node.key in self._registered:
            old = self.views.get(node.key)
            self.views[node.key] = self._new_views[node.key] = view
            if old is None or old["sites"].keys() != view["sites"].keys():
                self.groups.tick(has_news=True)
                self._spread_views(node.key)

    def _spread_views(self, *urgent: int) -> None:
        """Pass on the views that have waited longest, and the urgent ones."""
        if self._new_views:
            count = max(_VIEW_COPIES_PER_TICK // max(len(self._registered), 1), 1)
            keys = dict.fromkeys([*islice(self._new_views, count), *urgent])
            self._announce_now("views", {key: self._new_views.pop(key) for key in keys})

    def _sync(self, node: Member) -> None:
        self._spread_views()
        if self._new_views:
            self._deliver(node, ("views", dict(self._new_views)))

    def _leave(self, node: Member, reason: str, successor: int, leaves_objects: bool) -> None:
        row = self.nodes[node.key]
        if row["facts"]["role"] == "driver" and not leaves_objects:
            self._visitors.add(node.key)
            # Nothing is lost with it, so it can go before its leaving is stored.
            if self.journal.outage or row["facts"].get("is_onlooker"):
                farewell = {**row, "reason": reason, "successor": successor}
                self._deliver(node, ("node", node.key, farewell))
        self.declare_dead(node.key, reason, successor)

    def _fenced(self, node: Member, dead: int) -> None:
        self._count_fence(node.key, dead)

    def _count_fence(self, key: int, dead: int) -> None:
        if dead in self._unfenced:
            self._unfenced[dead].discard(key)
            if not self._unfenced[dead]:
                del self._unfenced[dead]
                self._write_node(dead, is_forgotten=True)
                if dead in self._visitors:
                    self._visitors.remove(dead)
                    del self.nodes[dead]
                    self.journal.delete("nodes", b"%d" % dead)

    def _start_job(self, node: Member, job_id: str) -> None:
        self._jobs[job_id] = node.key
        self.journal.set("jobs", job_id.encode(), node.key)
        self._report_outage(node, job_id)

    def _report_outage(self, node: Member, job_id: str | None = None) -> None:
        """With no job, the report is for the program that waits for that node to end."""
        if self.journal.outage is not None:
            self._deliver(node, ("report", job_id, self.journal.outage, None))

    def _end_job(self, job_id: str, is_final: bool = False) -> None:
        """An end that `is_final` has happened, whatever the journal says, and so need not wait."""
        self._jobs.pop(job_id, None)
        self._ended_jobs.append(job_id)
        self.groups.job_ended(job_id)
        self.journal.delete("jobs", job_id.encode())
        (self._announce_now if is_final else self.announce)("job_ended", job_id)
