"""List a cluster's nodes, jobs, actors, tasks, objects, workers, placement groups or problems."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from raylite._base import text
from raylite._base.commands import Failure
from raylite._base.memory import format_bytes
from raylite._cli import inspecting

NAME = "list"

# The columns of the default table. --format table has every field.
COLUMNS = {
    "nodes": "node_id node_name node_ip state is_head_node resources_total state_message",
    "jobs": "job_id submission_id status start_time node_id pid entrypoint",
    "actors": "actor_id class_name state name node_id pid num_restarts pending_calls",
    "tasks": "task_id name state attempt_number node_id worker_pid run_time error_type",
    "objects": "object_id object_size location node_id made_by holders",
    "workers": "worker_id worker_type is_alive pid job_id actor_id exit_detail",
    "placement-groups": "placement_group_id name state bundles",
    "problems": "kind is_active time_ms node_id message",
}
_EXAMPLES = """
    raylite list actors
    raylite list tasks -f state=FAILED --detail     with their tracebacks
    raylite list tasks -f name=train -f state!=FINISHED --limit 10
    raylite list objects --search load --json
"""
_LIMIT = 100
_MOST = 100_000  # The state API's limit. Below it, an extra row shows that there are more.
_CELL_CHARACTERS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_kind(parser, COLUMNS)
    add(
        "-f",
        "--filter",
        dest="filters",
        metavar="KEY=VALUE",
        type=_filter,
        action="append",
        default=[],
        help="keep the rows with this value, or with KEY!=VALUE the others; all filters apply",
    )
    add("--search", metavar="TEXT", help="keep the rows with this in a name, id or state")
    add("--limit", metavar="N", type=inspecting.count, default=_LIMIT, help="rows (default: 100)")
    add("--detail", action="store_true", help="more fields: tracebacks, and what each waits for")
    add_format(parser)
    inspecting.add_inspecting_flags(parser, _EXAMPLES)


def add_kind(parser: argparse.ArgumentParser, kinds: Any) -> None:
    def plural(word: str) -> str:
        word = word.replace("_", "-")
        return f"{word}s" if f"{word}s" in kinds else word

    choices = list(kinds)
    parser.add_argument("kind", metavar="KIND", type=plural, choices=choices, help=", ".join(kinds))


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("default", "table", "json", "yaml"),
        default="default",
        help="table has a column for every field; yaml needs PyYAML",
    )


def run(options: dict[str, Any]) -> None:
    from raylite.util import state

    kind, limit, show = options["kind"], options["limit"], printer(options)
    with inspecting.attached(options):
        filters = [_with_whole_id(each, options) for each in options["filters"]]
        function = getattr(state, f"list_{kind.replace('-', '_')}")
        settings = {"filters": filters, "search": options["search"], "detail": options["detail"]}
        found = inspecting.listed(function, options, limit=limit + (limit < _MOST), **settings)
    rows = [row.asdict() for row in found[:limit]]
    if show is not None:
        show(rows)
    elif not rows:
        print(f"No {kind.replace('-', ' ')}{' match' if filters or options['search'] else ''}.")
    elif options["format"] == "table":
        inspecting.print_lines(text.table((list(row.values()) for row in rows), list(rows[0])))
    elif options["detail"]:
        print("\n\n".join("\n".join(text.record(row)) for row in rows))
    else:
        columns = COLUMNS[kind].split()
        cells = ([_cell(row, column) for column in columns] for row in rows)
        inspecting.print_lines(text.table(cells, [each.removesuffix("_ms") for each in columns]))
    if len(found) > limit:
        print(f"(There are more than {limit}. Raise --limit, or --filter.)", file=sys.stderr)


def printer(options: dict[str, Any]) -> Callable[[Any], None] | None:
    """Return what prints a value in the chosen format, if that is one for programs."""
    if options["json"] and options["format"] not in ("default", "json"):
        raise ValueError(f"Give either --json or --format {options['format']}.")
    if options["json"] or options["format"] == "json":
        return inspecting.print_json
    if options["format"] != "yaml":
        return None
    try:
        import yaml
    except ImportError:
        raise Failure("--format yaml needs PyYAML: `pip install PyYAML`. Or use --json.") from None
    return lambda value: yaml.safe_dump(value, sys.stdout, sort_keys=False, explicit_start=True)


def _filter(given: str) -> tuple[str, str, str]:
    match = re.fullmatch(r"\s*(\w+)\s*(!=|==?)(.+)", given, re.DOTALL)
    if match is None:
        raise argparse.ArgumentTypeError(f"{given!r} is not like state=FAILED or state!=FAILED.")
    return match[1].lower(), match[2].replace("==", "="), match[3].strip()


def _with_whole_id(rule: tuple[str, str, str], options: dict[str, Any]) -> tuple[str, str, str]:
    """Tables show only the start of a node's id, so a filter may give only that start."""
    key, test, value = rule
    if key == "node_id":
        value = inspecting.find_node(value, inspecting.all_nodes(options), or_dead=True)["NodeID"]
    return key, test, value


def _cell(row: dict[str, Any], column: str) -> Any:
    if column == "run_time":
        start, end = row["start_time_ms"], row["end_time_ms"] or time.time() * 1000
        return text.duration((end - start) / 1000) if start else None
    value = row[column]
    if value is None or value == "":
        return None
    if column == "node_id":
        return value[:12]
    if column == "object_size":
        return format_bytes(value)
    if column in ("start_time", "time_ms"):
        return text.ago(value)
    if column == "resources_total":
        value = {k: v for k, v in value.items() if not k.startswith("node:") and "memory" not in k}
    if column == "bundles":
        value = [bundle.get("unit_resources", bundle) for bundle in value]
    shown = text.cell(text.headline(value) if column in ("message", "exit_detail") else value)
    return text.clip(shown, _CELL_CHARACTERS)
