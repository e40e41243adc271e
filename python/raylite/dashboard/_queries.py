"""What the page can ask about the cluster. Each answer is bounded, and names the silent nodes."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any

import raylite
from raylite.util import state

ANSWER_S = 4
_LISTS: dict[str, Callable[..., Any]] = {
    "jobs": state.list_jobs,
    "actors": state.list_actors,
    "tasks": state.list_tasks,
    "objects": state.list_objects,
    "nodes": state.list_nodes,
    "workers": state.list_workers,
    "placement_groups": state.list_placement_groups,
}
_FILTERS = "state", "status", "location", "name", "job_id", "actor_id", "node_id", "parent_task_id"
_MAX_ROWS = 1000
_MAX_PROBLEMS = 50
_MAX_FUNCTIONS = 200
_MAX_LOG_LINES = 10_000
_MAX_LOG_CHARACTERS = 1 << 20
_MAX_EVENTS = 100_000


class Missing(Exception):
    """The requested item does not exist, or has been forgotten."""


class Query(dict[str, str]):
    """A request's parameters."""

    def number(self, name: str, default: int, most: int) -> int:
        text = self.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,16}", text) or int(text) > most:
            raise ValueError(f"{name} must be a whole number up to {most}, not {text!r}.")
        return int(text)


class StateReader:
    """Runs the state queries for one response, and collects the nodes that did not answer."""

    def __init__(self) -> None:
        self._gaps: dict[str, str] = {}

    @property
    def gaps(self) -> list[str]:
        return list(self._gaps.values())

    def rows(self, function: Callable[..., Any], **options: Any) -> list[dict[str, Any]]:
        found = function(timeout=self.timeout_s(), raise_on_missing_output=False, **options)
        self.note(found.gaps_by_node)
        return [row.asdict() for row in found]

    def summary(self, function: Callable[..., Any]) -> dict[str, dict[str, int]]:
        """Return the counts by state, for the most frequent names."""
        found = function(timeout=self.timeout_s(), raise_on_missing_output=False)
        counts = {name: row["state_counts"] for name, row in found["cluster"]["summary"].items()}
        names = sorted(counts, key=lambda name: -sum(counts[name].values()))
        rest: dict[str, int] = {}
        for name in names[_MAX_FUNCTIONS:]:
            for key, count in counts.pop(name).items():
                rest[key] = rest.get(key, 0) + count
        kept = {name: counts[name] for name in names[:_MAX_FUNCTIONS]}
        return {**kept, "(others)": rest} if rest else kept

    def note(self, gaps_by_node: dict[str, str]) -> None:
        """Keep the first explanation for each silent node."""
        self._gaps |= {node: gap for node, gap in gaps_by_node.items() if node not in self._gaps}

    def answer(self, **parts: Any) -> dict[str, Any]:
        return {**parts, "gaps": self.gaps, "now_ms": round(time.time() * 1000)}

    def timeout_s(self) -> float:
        """A node that was silent a moment ago is hardly waited for again."""
        return 1 if self.gaps else ANSWER_S


def overview(_: Query) -> dict[str, Any]:
    reader = StateReader()
    return reader.answer(
        nodes=reader.rows(state.list_nodes, limit=_MAX_ROWS),
        problems=reader.rows(state.list_problems, limit=_MAX_PROBLEMS),
        tasks=reader.summary(state.summarize_tasks),
        actors=reader.summary(state.summarize_actors),
        version=raylite.__version__,
    )


def rows(query: Query) -> dict[str, Any]:
    reader, limit = StateReader(), query.number("limit", 100, _MAX_ROWS)
    found = reader.rows(
        _lister(query["kind"]),
        filters=[(name, "=", query[name]) for name in _FILTERS if query.get(name)],
        search=query.get("search") or None,
        limit=limit + 1,
    )
    return reader.answer(rows=found[:limit], has_more=len(found) > limit)


def item(query: Query) -> dict[str, Any]:
    """`others` has a task's earlier attempts, or an object's rows on other nodes."""
    reader, noun = StateReader(), query["kind"].removesuffix("s")
    filters = [(f"{noun}_id", "=", query["id"])]
    found = reader.rows(_lister(query["kind"]), filters=filters, detail=True)
    if not found:
        cause = " ".join(reader.gaps) or "Nodes remember only the most recent ones."
        raise Missing(f"No {noun} with the id {query['id']} is known. {cause}")
    found.sort(key=lambda row: -(row.get("attempt_number") or 0))
    return reader.answer(row=found[0], others=found[1:])


def log_files(query: Query) -> dict[str, Any]:
    return {"files": state.list_logs(node_id=query.get("node_id") or None, timeout=ANSWER_S)}


def log(query: Query) -> dict[str, Any]:
    """The node refuses whatever is not a plain file in its log folder."""
    names = "node_id", "filename", "worker_id", "submission_id", "suffix"
    which: dict[str, Any] = {name: query[name] for name in names if query.get(name)}
    lines = query.number("lines", 200, _MAX_LOG_LINES)
    text, is_cut = "", False
    for chunk in state.get_log(
        tail=lines, timeout=ANSWER_S, errors="replace", filter_ansi_code=True, **which
    ):
        text += chunk
        if len(text) > _MAX_LOG_CHARACTERS:
            text, is_cut = text[-_MAX_LOG_CHARACTERS:], True
    return {"text": text, "is_cut": is_cut or text.count("\n") >= lines}


def timeline(query: Query) -> dict[str, Any]:
    reader, limit = StateReader(), query.number("limit", 2000, _MAX_EVENTS)
    reader.rows(state.list_node_stats)  # A trace does not say which nodes it lacks.
    timeout_s = reader.timeout_s() * (1 + limit / 10_000)
    return reader.answer(events=raylite.timeline(limit=limit, timeout=timeout_s))


def _lister(kind: str) -> Callable[..., Any]:
    if kind not in _LISTS:
        raise Missing(f"There is no list of {kind!r}. There are: {', '.join(_LISTS)}.")
    return _LISTS[kind]
