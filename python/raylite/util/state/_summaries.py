"""The `summarize_` functions, in the shapes that Ray gives."""

from __future__ import annotations

from collections import Counter
from typing import Any

from raylite._protocol import queries
from raylite._protocol.query import Query
from raylite.util.state import _sources

_TASK_TOTALS = {
    "NORMAL_TASK": "total_tasks",
    "ACTOR_TASK": "total_actor_tasks",
    "ACTOR_CREATION_TASK": "total_actor_scheduled",
}


def summarize_tasks(
    address: str | None = None,
    timeout: float = 30,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> dict[str, Any]:
    """Count all attempts that the living nodes have seen, by name and state."""
    summary: dict[str, Any] = {}
    totals = dict.fromkeys(_TASK_TOTALS.values(), 0)
    with _sources.reach(address, timeout, raise_on_missing_output) as source:
        for name, kind, states in (
            row for rows in source.ask(queries.CountTasks()) for row in rows
        ):
            entry = {"func_or_class_name": name, "type": kind, "state_counts": {}}
            _add(summary.setdefault(name, entry)["state_counts"], states)
            totals[_TASK_TOTALS[kind]] += sum(states.values())
    return {"cluster": {"summary": summary, **totals, "summary_by": "func_name"}}


def summarize_actors(
    address: str | None = None,
    timeout: float = 30,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> dict[str, Any]:
    """Count the living and the remembered actors, by class and state."""
    with _sources.reach(address, timeout, raise_on_missing_output) as source:
        actors = _sources.actors(source, Query([], "", 0, False))
    summary: dict[str, Any] = {}
    for actor in actors:
        entry = {"class_name": actor["class_name"], "state_counts": {}}
        _add(summary.setdefault(actor["class_name"], entry)["state_counts"], {actor["state"]: 1})
    return {"cluster": {"summary": summary, "total_actors": len(actors), "summary_by": "class"}}


def summarize_objects(
    address: str | None = None,
    timeout: float = 30,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> dict[str, Any]:
    """Count and size the objects and their copies, by the name of the task that made them."""
    with _sources.reach(address, timeout, raise_on_missing_output) as source:
        nodes = source.ask(queries.SumObjects())
    makers = Counter(maker for totals in nodes for maker in {maker for maker, _ in totals})
    summary: dict[str, Any] = {
        maker: {"total_num_nodes": count, "task_state_counts": {}}
        for maker, count in makers.items()
    }
    cluster = {"total_objects": 0, "total_size_mb": 0.0}
    for totals in nodes:
        for (maker, status), (count, size) in totals.items():
            _add(summary[maker]["task_state_counts"], {status: count})
            for target in (summary[maker], cluster):
                _add(target, {"total_objects": count, "total_size_mb": size / 2**20})
    extras = {"callsite_enabled": False, "summary_by": "made_by"}
    return {"cluster": {"summary": summary, **cluster, **extras}}


def _add(target: dict[str, Any], amounts: dict[str, Any]) -> None:
    for key, amount in amounts.items():
        target[key] = target.get(key, 0) + amount
