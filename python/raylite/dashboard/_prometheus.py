"""/metrics: the cluster's own figures, named `raylite_...`, and users', named `ray_...`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from raylite._client import state_queries
from raylite._protocol import queries
from raylite._protocol.metrics import Family, Tags
from raylite.dashboard._queries import ANSWER_S, Query, StateReader
from raylite.util import state

Series = Iterable[tuple[dict[str, str], float]]

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ALL = 10_000
_PROBLEMS = "stall", "death", "memory", "failure", "node", "notice"
_NODE_FIGURES = {
    "cpu_count": ("cpus", "gauge", "The CPUs that the node may use."),
    "cpu_busy_seconds": ("cpu_busy_seconds", "counter", "CPU time that was used."),
    "cpu_total_seconds": ("cpu_capacity_seconds", "counter", "CPU time, used or idle."),
    "memory_used_bytes": ("memory_used_bytes", "gauge", "Memory in use."),
    "memory_limit_bytes": ("memory_limit_bytes", "gauge", "The machine's or cgroup's memory."),
    "store_used_bytes": ("store_used_bytes", "gauge", "What the object store holds in memory."),
    "store_capacity_bytes": ("store_capacity_bytes", "gauge", "The object store's size."),
    "spilled_bytes": ("spilled_bytes", "gauge", "Objects on disk."),
    "object_count": ("objects", "gauge", "Objects that the node knows."),
    "worker_count": ("workers", "gauge", "Worker processes."),
    "actor_count": ("actors", "gauge", "Living actors."),
    "tasks_pending": ("tasks_pending", "gauge", "Tasks that have not started."),
    "tasks_running": ("tasks_running", "gauge", "Tasks that run."),
    "tasks_finished": ("tasks_finished", "counter", "Tasks that have succeeded."),
    "tasks_failed": ("tasks_failed", "counter", "Tasks that have failed."),
}


def render() -> tuple[bytes, int, None, str]:
    """Return the arguments of a response."""
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Cluster())
    return generate_latest(registry), 200, None, _CONTENT_TYPE


def users_rows(_: Query) -> dict[str, Any]:
    reader = StateReader()
    rows = [
        {
            "name": family.name,
            "kind": family.kind,
            "description": family.description,
            "tags": dict(tags),
            # As text, since JSON has no infinity.
            "value": str(sum(values[:-1]) if family.kind == "histogram" else values[0]),
            "sum": str(values[-1]),
        }
        for family, series in users_metrics(reader)
        for tags, values in sorted(series)
    ]
    return reader.answer(rows=rows)


class _Cluster(Collector):
    def collect(self) -> Iterator[Metric]:
        reader = StateReader()
        yield from _of_nodes(reader)
        yield from _of_work(reader)
        yield from _of_users(reader)
        silent: Series = [({}, len(reader.gaps))]
        yield _metric("silent_nodes", "gauge", "Nodes that are missing from this scrape.", silent)


def _of_nodes(reader: StateReader) -> Iterator[Metric]:
    def labels(row: dict[str, Any]) -> dict[str, str]:
        return {"node_id": row["node_id"], "node_name": row["node_name"]}

    stats = reader.rows(state.list_node_stats, limit=_ALL)
    for field, (name, kind, text) in _NODE_FIGURES.items():
        yield _metric(f"node_{name}", kind, text, [(labels(row), row[field]) for row in stats])
    nodes = reader.rows(state.list_nodes, limit=_ALL)
    counts = {"ALIVE": 0, "DEAD": 0, **Counter(node["state"] for node in nodes)}
    yield _metric("nodes", "gauge", "Nodes.", [({"state": s}, n) for s, n in counts.items()])
    for name, field in (("capacity", "resources_total"), ("available", "resources_available")):
        amounts = [
            ({**labels(node), "resource": resource}, node[field].get(resource, 0))
            for node in nodes
            for resource in node["resources_total"]
            if node["state"] == "ALIVE" and not resource.startswith("node:")
        ]
        yield _metric(f"node_resource_{name}", "gauge", f"Resources: {name}.", amounts)


def _of_work(reader: StateReader) -> Iterator[Metric]:
    for noun, function in (("tasks", state.summarize_tasks), ("actors", state.summarize_actors)):
        series = [
            ({"name": name, "state": key}, count)
            for name, counts in reader.summary(function).items()
            for key, count in counts.items()
        ]
        yield _metric(noun, "gauge", f"The {noun} of each name and state.", series)
    problems = reader.rows(state.list_problems, limit=_ALL)
    counts = Counter(row["kind"] for row in problems if row["is_active"])
    active = [({"kind": kind}, counts[kind]) for kind in _PROBLEMS]
    yield _metric("problems", "gauge", "Problems that go on now, such as stalls.", active)


def _metric(name: str, kind: str, text: str, series: Series) -> Metric:
    metric = Metric(f"raylite_{name}", text, kind)
    for labels, value in series:
        plain = {k: v.encode(errors="backslashreplace").decode() for k, v in labels.items()}
        metric.add_sample(metric.name + "_total" * (kind == "counter"), plain, value)
    return metric


def _of_users(reader: StateReader) -> Iterator[Metric]:
    taken: set[str] = set()
    for family, series in users_metrics(reader):
        name = f"ray_{family.name}"
        if family.kind == "counter":
            name = name.removesuffix("_total")
        endings = {"counter": ["_total"], "histogram": ["", "_bucket", "_count", "_sum"]}
        # The counters "a" and "a_total" would be one to Prometheus, which refuses the repetition.
        while taken & (names := {name + each for each in endings.get(family.kind, [""])}):
            name += f"_{family.kind}"
        taken |= names
        metric = Metric(name, family.description or f"A user's {family.kind}.", family.kind)
        for tags, values in series:
            labels = dict(tags)
            if family.kind != "histogram":
                metric.add_sample(name + "_total" * (family.kind == "counter"), labels, values[0])
                continue
            ends = [*map(floatToGoString, family.boundaries), "+Inf"]
            for end, count in zip(ends, accumulate(values), strict=False):
                metric.add_sample(f"{name}_bucket", {**labels, "le": end}, count)
            metric.add_sample(f"{name}_count", labels, sum(values[:-1]))
            metric.add_sample(f"{name}_sum", labels, values[-1])
        yield metric


def users_metrics(reader: StateReader) -> list[tuple[Family, list[tuple[Tags, list[float]]]]]:
    with state_queries.reach() as runtime:
        sent, gaps = state_queries.ask(runtime, queries.SendMetrics(), timeout_s=reader.timeout_s())
        reader.note(gaps)
        found = []
        for head in (node_id for node_id, is_head in sent.items() if is_head):
            read, gaps = state_queries.ask(
                runtime, queries.ReadMetrics(), node_id=head, timeout_s=ANSWER_S
            )
            reader.note(gaps)
            found += read.get(head, [])
    return [(Family(*fields), series) for fields, series in found]
