"""Show all that is known of one node, job, actor, task, object, worker or placement group."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

from raylite._base import text
from raylite._base.commands import Failure
from raylite._cli import inspecting, listing

_EXAMPLES = """
    raylite get task ID         its traceback, or what it waits for
    raylite get actor Trainer   by id, name or class; why it died, if it has
    raylite get node pi-3 --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing.add_kind(parser, [kind for kind in listing.COLUMNS if kind != "problems"])
    parser.add_argument("id", metavar="ID", help="as `raylite list` shows it")
    listing.add_format(parser)
    inspecting.add_inspecting_flags(parser, _EXAMPLES)


def run(options: dict[str, Any]) -> None:
    from raylite.util import state

    kind, name, show = options["kind"].replace("-", "_"), options["id"], listing.printer(options)
    with inspecting.attached(options):
        if kind == "nodes":
            name = inspecting.find_node(name, inspecting.all_nodes(options), or_dead=True)["NodeID"]
        elif kind == "actors":
            name = inspecting.find_actor_id(name, options)
        listed = partial(inspecting.listed, getattr(state, f"list_{kind}"), options, detail=True)
        if kind == "jobs":
            found = [job for job in listed(search=name) if name in (job.job_id, job.submission_id)]
        else:
            found = listed(filters=[(f"{kind[:-1]}_id", "=", name)])
    if not found:
        raise Failure(
            f"No {kind[:-1].replace('_', ' ')} {name!r} is known. See `raylite list "
            f"{options['kind']}`; old ones are forgotten."
        )
    # A task has a row for each attempt, and an object one for each node that knows it.
    row = max((each.asdict() for each in found), key=lambda each: each.get("attempt_number", 0))
    if show is not None:
        show(row)
    elif options["format"] == "table":
        inspecting.print_lines(text.table([list(row.values())], list(row)))
    else:
        inspecting.print_lines(text.record(row))
