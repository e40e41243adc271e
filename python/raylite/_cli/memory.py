"""Show who holds what: each node's memory and store, its processes, and the largest objects.

An object is freed when its last holder lets go. Several may hold one, so the holders' sizes can
add up to more than the store has.
"""

from __future__ import annotations

import argparse
from typing import Any

from raylite._base import text
from raylite._base.commands import add_ignored
from raylite._base.memory import format_bytes
from raylite._cli import inspecting
from raylite._client import state_queries
from raylite._protocol import queries

_EXAMPLES = """
    raylite memory
    raylite memory --node pi-3 --limit 50
    raylite memory --stats-only --json
"""
_COUNTED_OBJECTS = 5000
_NODE_FIELDS = (
    *("node_id", "node_name", "memory_used_bytes", "memory_limit_bytes"),
    *("store_used_bytes", "store_capacity_bytes", "spilled_bytes"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inspecting.add_node_flag(parser)
    add(
        "--limit",
        "--num-entries",
        metavar="N",
        type=inspecting.count,
        default=10,
        help="rows in each table, largest first (default: 10)",
    )
    add("--stats-only", action="store_true", help="only each node's totals")
    add_ignored(parser, "--group-by", "--sort-by", "--units")
    add_ignored(parser, "--no-format", has_value=False)
    inspecting.add_inspecting_flags(parser, _EXAMPLES)


def run(options: dict[str, Any]) -> None:
    from raylite.util import state

    limit, most = options["limit"], max(options["limit"], _COUNTED_OBJECTS)
    with inspecting.attached(options) as runtime:
        node_id, timeout_s = inspecting.chosen_node_id(options), options["timeout"]
        filters = [] if node_id is None else [("node_id", "=", node_id)]
        questions = [
            lambda: inspecting.listed(state.list_node_stats, options, filters=filters, limit=most),
            lambda: inspecting.listed(state.list_objects, options, filters=filters, limit=most),
            lambda: state_queries.ask(
                runtime, queries.ListProcesses(), node_id=node_id, timeout_s=timeout_s
            )[0],
        ]
        nodes, *rest = inspecting.together(*questions[: 1 if options["stats_only"] else None])
    report: dict[str, Any] = {"nodes": [{key: n[key] for key in _NODE_FIELDS} for n in nodes]}
    if rest:
        objects = [row.asdict() for row in rest[0]]
        processes = [row for rows in rest[1].values() for row in rows]
        report["processes"] = sorted(processes, key=lambda row: -row["private_bytes"])[:limit]
        report["holders"] = _holders(objects)[:limit]
        report["objects"] = objects[:limit]
        report["counted_objects"], report["has_more_objects"] = len(objects), len(objects) == most
    if options["json"]:
        inspecting.print_json({**report, "gaps": nodes.gaps})
    else:
        print(_describe(report))


def _holders(objects: list[dict[str, Any]]) -> list[dict[str, Any]]:
    totals: dict[tuple[str, str], list[int]] = {}
    for row in objects:
        for holder in row["holders"]:
            totals.setdefault((row["node_id"], holder), []).append(row["object_size"])
    rows = [
        {"node_id": node_id, "holder": holder, "object_count": len(sizes), "size_bytes": sum(sizes)}
        for (node_id, holder), sizes in totals.items()
    ]
    return sorted(rows, key=lambda row: row["size_bytes"], reverse=True)


def _describe(report: dict[str, Any]) -> str:
    def use(node: dict[str, Any], used: str, most: str) -> str:
        share = node[used] / max(node[most], 1)
        return f"{format_bytes(node[used])} of {format_bytes(node[most])} ({share:.0%})"

    nodes = [
        (
            *(node["node_id"][:12], node["node_name"]),
            use(node, "memory_used_bytes", "memory_limit_bytes"),
            use(node, "store_used_bytes", "store_capacity_bytes"),
            format_bytes(node["spilled_bytes"]),
        )
        for node in report["nodes"]
    ]
    parts = {"Nodes": text.table(nodes, ("node", "name", "memory", "object store", "spilled"))}
    if "objects" in report:
        parts["Processes, by their memory outside the store"] = _table(
            report["processes"], "private_bytes", pid="pid", title="runs"
        )
        among = f" (of the {report['counted_objects']:,} largest)" * report["has_more_objects"]
        parts[f"Holders of objects{among}"] = _table(
            report["holders"], "size_bytes", object_count="objects", holder="holder"
        )
        titles = {"object_id": "object", "location": "where", "made_by": "made by"}
        parts["Largest objects"] = _table(
            report["objects"], "object_size", **titles, holders="held by"
        )
    return text.sections(parts)


def _table(rows: list[dict[str, Any]], size: str, **titles: str) -> list[str]:
    cells = [[format_bytes(r[size]), r["node_id"][:12], *(r[key] for key in titles)] for r in rows]
    return text.table(cells, ["size", "node", *titles.values()])
