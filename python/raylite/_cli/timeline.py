"""Write a trace of the recent tasks on every node, which Perfetto or chrome://tracing opens."""

from __future__ import annotations

import argparse
import json
import os
import time
from typing import Any

import raylite
from raylite._base import text
from raylite._base.commands import Failure
from raylite._cli import inspecting

_EXAMPLES = """
    raylite timeline                 writes raylite-timeline-DATE-TIME.json here
    raylite timeline trace.json --limit 5000
    raylite timeline --json | gzip > trace.json.gz
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", help="where to write it; --json prints it instead")
    add("--limit", metavar="N", type=inspecting.count, help="the newest N tasks of each node")
    inspecting.add_inspecting_flags(parser, _EXAMPLES)


def run(options: dict[str, Any]) -> None:
    path = options["file"]
    if path is not None and options["json"]:
        raise ValueError("Give either FILE or --json, which prints the trace instead.")
    with inspecting.attached(options):
        events = raylite.timeline(limit=options["limit"], timeout=options["timeout"]) or []
    if options["json"]:
        print(json.dumps(events))
        return
    path = os.path.abspath(path or time.strftime("raylite-timeline-%Y-%m-%d-%H%M%S.json"))
    try:
        with open(path, "w") as file:
            file.write(json.dumps(events))
    except OSError as error:
        raise Failure(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    spans = text.counted(sum(event["ph"] == "X" for event in events), "span")
    print(f"Wrote {spans} to {path}. Open it at https://ui.perfetto.dev or in chrome://tracing.")
