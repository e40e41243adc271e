"""The head's role: the cluster's cold tables, and the only say in whether a node is dead.

No task passes through here. Whatever the head announces, it has first stored in its journal.
It has no I/O and no clock of its own, so it runs in the simulation too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from raylite._cluster.detached import DetachedActors
from raylite._cluster.groups import Groups
from raylite._cluster.packages import Packages
from raylite._cluster.submissions import Submissions
from raylite._cluster.tables import Answers, KeyValues, Names

if TYPE_CHECKING:
    from raylite._cluster.agent import Agent
    from raylite._cluster.journal import Journal
    from raylite._core.scheduler.records import Member

_LONGEST_TICK_S = 0.5  # A longer one means that the head itself was stopped.
_HANGUP_GRACE_S = 2.0
# Each view goes to each node. Past this many such copies in a tick, views wait for their turn.
_VIEW_COPIES_PER_TICK = 10_000
_REMEMBERED_JOBS = 10_000
_NOT_REPEATABLE = "kv_put", "kv_delete", "stop_submission", "delete_submission"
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
        self._post = agent.post
        self._node_timeout_s = node_timeout_s
        self.longest_tick_s = min(_LONGEST_TICK_S, node_timeout_s / 4)
        self._jobs = {key.decode(): node for key, node in journal.tables.get("jobs", {}).items()}
        self._ended_jobs: deque[str] = deque(maxlen=_REMEMBERED_JOBS)
        self._registered: dict[int, Member] = {}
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
        self.groups = Groups(self)
        self.submissions = Submissions(self)
        self.detached = DetachedActors(self, set(self._silence_s))
        self.packages = Packages(journal, lambda: self._jobs.keys() | self.detached.job_ids())
        self._answers = Answers(journal)
        key_values = KeyValues(journal)
        self._handlers: dict[str, Callable[..., Any]] = {
            "describe_node": lambda _, key: self.nodes.get(key, _STRANGER),
            "fenced": self._fenced,
            "leave": self._leave,
            "start_job": self._start_job,
            "end_job": lambda _, job_id: self._end_job(job_id),
            "forward": lambda node, message: self._post.receive(node.key, [message]),
            "sync": self._sync,
            **self.names.handlers(),
            **self.groups.handlers(),
            **self.detached.handlers(),
            **self.packages.handlers(),
            **self.submissions.handlers(),
            **key_values.handlers(),
        }
        self._post.handlers.update(register=self._register, ask=self._ask, view=self._view)
        for key in list(self._silence_s):
            if self.nodes[key]["facts"]["role"] == "head":
                self.declare_dead(key, "it was the head, and the head was restarted")

    def close(self) -> None:
        """Record nothing more. The end of this node's own work must not reach the tables."""
        self.agent.on_actor_change = None
        self._registered.clear()
        self._silence_s.clear()
        self._hangup_s.clear()

    def is_dead(self, key: int) -> bool:
        return key in self.nodes and self.nodes[key]["reason"] is not None

    def send(self, key: int, *message: Any) -> None:
        """Send a node a message, once all that has been written so far is safe."""
        if key in self._registered:
            self.journal.after_commit(partial(self._deliver, self._registered[key], message))

    def _deliver(self, node: Member, message: tuple[Any, ...]) -> None:
        self._post.send(node, message)

    def announce(self, *message: Any) -> None:
        # This node last: once it has fenced a node, it sends that one nothing more.
        for key in sorted(self._registered, key=self.agent.me.key.__eq__):
            self.send(key, *message)

    def report(self, text: str) -> None:
        """Tell every driver in the cluster."""
        for job_id, key in self._jobs.items():
            self.send(key, "report", job_id, text, None)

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

    def is_pressed(self) -> bool:
        """Whether something waits for the next ticks."""
        return bool(self._hangup_s or self._new_views) or self.groups.has_unplaced()

    def declare_dead(self, key: int, reason: str, successor: int = 0) -> None:
        if self._silence_s.pop(key, None) is None:
            return
        self._write_node(key, reason=reason, successor=successor)
        for table in (self._registered, self.views, self._new_views, self._hangup_s):
            table.pop(key, None)
        self._unfenced[key] = set(self._silence_s)
        for dead in list(self._unfenced):
            self._count_fence(key, dead)
        self.names.node_died(key)
        self.groups.node_died(key)
        self.submissions.node_died(key, reason)
        for job_id in [job_id for job_id, node in self._jobs.items() if node == key]:
            self._end_job(job_id)
        self.detached.node_settled(key)

    def end_supervisor(self, binary: bytes, job_id: str) -> None:
        self.detached.end(binary, "the job that it supervised has ended.")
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
        snapshot = {
            "nodes": dict(self.nodes),
            "views": dict(self.views),
            "removed_groups": self.groups.removed_ids(),
            "ended_jobs": list(self._ended_jobs),
        }
        self.send(node.key, "welcome", snapshot)
        self.groups.node_registered(node.key, bundles)

    def _ask(self, node: Member, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        if node.key not in self._registered:
            return  # It has been declared dead, and this node has yet to hear of that itself.
        reply = partial(self.send, node.key, "answer", number)
        request = partial(self._handlers[name], node, *arguments)
        value = self._answers.once(node, number, request) if name in _NOT_REPEATABLE else request()
        if callable(value):
            value(reply)
        else:
            reply(value)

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
            self.announce("views", {key: self._new_views.pop(key) for key in keys})

    def _sync(self, node: Member) -> None:
        self._spread_views()
        if self._new_views:
            self.send(node.key, "views", dict(self._new_views))

    def _leave(self, node: Member, reason: str, successor: int, leaves_objects: bool) -> None:
        if self.nodes[node.key]["facts"]["role"] == "driver" and not leaves_objects:
            self._visitors.add(node.key)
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
        if self.journal.outage is not None:
            self.send(node.key, "report", job_id, self.journal.outage, None)

    def _end_job(self, job_id: str) -> None:
        self._jobs.pop(job_id, None)
        self._ended_jobs.append(job_id)
        self.groups.job_ended(job_id)
        self.journal.delete("jobs", job_id.encode())
        self.announce("job_ended", job_id)
