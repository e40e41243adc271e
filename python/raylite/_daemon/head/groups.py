"""The head's part in placement groups: it plans where bundles go, and commits in two phases."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from raylite._daemon.head.planning import plan

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member
    from raylite._daemon.head.head import Head
    from raylite._daemon.head.journal import Journal

_REMEMBERED_REMOVALS = 1000
_RETRY_TICKS = 10
_PROBLEM = itemgetter("bundles", "selectors", "strategy", "nodes")


class _Attempt(NamedTuple):
    group_id: bytes
    indexes: dict[int, list[int]]  # Of the bundles, by node.
    unanswered: set[int]


class Groups:
    def __init__(self, head: Head, journal: Journal) -> None:
        self._head = head
        # Each row is what the creator gave, with its job, its state, and a node key or None for
        # each bundle.
        self._rows: dict[bytes, dict[str, Any]] = dict(journal.tables.get("groups", {}))
        self._removed: dict[bytes, dict[str, Any]] = {}
        self._attempts: dict[int, _Attempt] = {}
        self._attempt_count = 0
        self._tick_count = 0
        self._waiters: dict[bytes, list[Callable[[bool], None]]] = {}

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "create_group": self._create,
            "remove_group": lambda _, group_id: self._remove(group_id),
            "group": lambda _, group_id: self._describe(group_id),
            "groups": lambda _: {key: self._describe(key) for key in (*self._removed, *self._rows)},
            "find_group": lambda _, name: self._find(name),
            "await_group": self._await,
        }

    def as_in(self, journal: Journal) -> Groups:
        """Return the groups that a journal has, with the removed ones that it does not."""
        groups = Groups(self._head, journal)
        groups._removed = {
            key: row for key, row in self._removed.items() if key not in groups._rows
        }
        return groups

    def has_unplaced(self) -> bool:
        return any(None in row["nodes"] for row in self._rows.values())

    def removed_ids(self) -> list[bytes]:
        return list(self._removed)

    def tick(self, has_news: bool) -> None:
        self._tick_count += 1
        if not has_news and self._tick_count % _RETRY_TICKS:
            return
        # One at a time, since two plans would count on the same free resources.
        misfit = None
        for group_id, row in self._rows.items():
            if self._attempts:
                return
            # Groups that wait are mostly alike, and one plan settles a whole run of them.
            if None in row["nodes"] and (problem := _PROBLEM(row)) != misfit:
                self._try(group_id, row)
                misfit = problem

    def node_died(self, key: int) -> None:
        for number, attempt in list(self._attempts.items()):
            if key in attempt.indexes:
                self._abort(number)
        self.node_registered(key, [])

    def node_registered(self, key: int, bundles: list[tuple[bytes, int]]) -> None:
        """Make the table agree with the bundles that a node really has."""
        unknown = set(bundles)
        for group_id, row in self._rows.items():
            recorded = {(group_id, i) for i, node in enumerate(row["nodes"]) if node == key}
            if lost := recorded - unknown:
                nodes = [None if (group_id, i) in lost else n for i, n in enumerate(row["nodes"])]
                self._write(group_id, nodes=nodes, state="RESCHEDULING")
            unknown -= recorded
        if unknown:
            self._head.send(key, "release_bundles", sorted(unknown))

    def job_ended(self, job_id: str) -> None:
        for group_id, row in list(self._rows.items()):
            if row["job_id"] == job_id and not row["is_detached"]:
                self._remove(group_id)

    def _create(self, _: Member, group_id: bytes, given: dict[str, Any], job_id: str) -> bool:
        if group_id not in self._rows:
            if given["name"] and self._find((given["namespace"], given["name"])) is not None:
                return False
            self._rows[group_id] = given
            self._write(
                group_id, job_id=job_id, nodes=[None] * len(given["bundles"]), state="PENDING"
            )
            self.tick(has_news=True)
        return True

    def _remove(self, group_id: bytes) -> None:
        if group_id not in self._rows:
            return
        self._removed[group_id] = {**self._rows.pop(group_id), "state": "REMOVED"}
        if len(self._removed) > _REMEMBERED_REMOVALS:
            del self._removed[next(iter(self._removed))]
        self._attempts = {n: a for n, a in self._attempts.items() if a.group_id != group_id}
        self._head.journal.delete("groups", group_id)
        self._head.announce("group_removed", group_id)
        self._wake(group_id, False)

    def _find(self, name: tuple[str, str]) -> bytes | None:
        named = (key for key, row in self._rows.items() if (row["namespace"], row["name"]) == name)
        return next(named, None)

    def _describe(self, group_id: bytes) -> dict[str, Any] | None:
        row = self._rows.get(group_id) or self._removed.get(group_id)
        if row is None:
            return None
        nodes = [key and self._head.nodes[key]["facts"]["node_id"] for key in row["nodes"]]
        return {**row, "nodes": nodes}

    def _await(self, _: Member, group_id: bytes) -> bool | Callable[..., None]:
        row = self._rows.get(group_id)
        if row is None or row["state"] == "CREATED":
            return row is not None
        return self._waiters.setdefault(group_id, []).append

    def _wake(self, group_id: bytes, is_created: bool) -> None:
        for reply in self._waiters.pop(group_id, []):
            reply(is_created)

    def _write(self, group_id: bytes, **changes: Any) -> None:
        row = self._rows[group_id] = {**self._rows[group_id], **changes}
        self._head.journal.set("groups", group_id, row)

    def _try(self, group_id: bytes, row: dict[str, Any]) -> None:
        offers = {
            key: ({} if view["is_draining"] else view["sites"][None][1], facts["labels"])
            for key, view in self._head.views.items()
            if (facts := self._head.nodes[key]["facts"])["role"] != "driver"
        }
        chosen = plan(row["bundles"], row["selectors"], row["strategy"], row["nodes"], offers)
        if chosen is None:
            return
        indexes: dict[int, list[int]] = {}
        for index, key in enumerate(chosen):
            if row["nodes"][index] is None:
                indexes.setdefault(key, []).append(index)
        self._attempt_count += 1
        self._attempts[self._attempt_count] = _Attempt(group_id, indexes, set(indexes))
        for key, some in indexes.items():
            bundles = {(group_id, index): row["bundles"][index] for index in some}
            self._head.send(key, "prepare", self._attempt_count, bundles)

    def prepared(self, node: Member, number: int, has_all: bool) -> None:
        attempt = self._attempts.get(number)
        if attempt is None:
            return
        if not has_all:
            self._abort(number)
            return
        attempt.unanswered.remove(node.key)
        if attempt.unanswered:
            return
        del self._attempts[number]
        nodes = list(self._rows[attempt.group_id]["nodes"])
        for key, some in attempt.indexes.items():
            for index in some:
                nodes[index] = key
        is_whole = None not in nodes
        self._write(attempt.group_id, nodes=nodes, state="CREATED" if is_whole else "RESCHEDULING")
        self._tell_nodes(attempt, "commit")
        if is_whole:
            self._wake(attempt.group_id, True)
        self.tick(has_news=True)

    def _abort(self, number: int) -> None:
        self._tell_nodes(self._attempts.pop(number), "release_bundles")

    def _tell_nodes(self, attempt: _Attempt, kind: str) -> None:
        for key, some in attempt.indexes.items():
            self._head.send(key, kind, [(attempt.group_id, index) for index in some])
