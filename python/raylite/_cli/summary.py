"""Count a cluster's tasks by name, its actors by class, or its objects by what made them."""

from __future__ import annotations

import argparse
from typing import Any

from raylite._base import text
from raylite._base.memory import format_bytes
from raylite._cli import inspecting, listing

_EXAMPLES = """
    raylite summary tasks     how many attempts of each wait, run, have finished or have failed
    raylite summary actors
    raylite summary objects --json
"""
_LAST_STATES = ("ALIVE", "RUNNING", "RUNNING_IN_RAY_GET", "FINISHED", "FAILED", "DEAD")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing.add_kind(parser, ("tasks", "actors", "objects"))
    inspecting.add_inspecting_flags(parser, _EXAMPLES)


def run(options: dict[str, Any]) -> None:
    from raylite.util import state

    kind = options["kind"]
    with inspecting.attached(options):
        answer = inspecting.listed(getattr(state, f"summarize_{kind}"), options)
    summary = answer["cluster"]["summary"]
    if options["json"]:
        inspecting.print_json(answer)
    elif not summary:
        print(f"No {kind}.")
    elif kind == "objects":
        inspecting.print_lines(_objects(summary))
    else:
        inspecting.print_lines(_counts(summary, "name" if kind == "tasks" else "class"))


def _counts(summary: dict[str, Any], title: str) -> list[str]:
    counts = {name: entry["state_counts"] for name, entry in summary.items()}
    seen = {state for each in counts.values() for state in each}
    states = [*sorted(seen - {*_LAST_STATES}), *(each for each in _LAST_STATES if each in seen)]
    rows = [[name, *map(counts[name].get, states)] for name in sorted(counts)]
    total = ["(all)", *(sum(each.get(state, 0) for each in counts.values()) for state in states)]
    return text.table([*rows, total] if len(rows) > 1 else rows, [title, *states])


def _objects(summary: dict[str, Any]) -> list[str]:
    rows = [
        (
            *(name, entry["total_objects"], format_bytes(entry["total_size_mb"] * 2**20)),
            entry["total_num_nodes"],
        )
        for name, entry in sorted(summary.items(), key=lambda item: -item[1]["total_size_mb"])
    ]
    return text.table(rows, ("made by", "objects", "size", "nodes"))
