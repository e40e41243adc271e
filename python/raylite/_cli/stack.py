"""Show the Python stack of every worker and driver, and the task or actor that each is.

The processes go on undisturbed, even in native code that holds the GIL. Workers with the same stack
are shown together.
"""

from __future__ import annotations

import argparse
import re
from typing import Any

from raylite._base import text
from raylite._base.commands import Failure, warn
from raylite._cli import inspecting

_EXAMPLES = """
    raylite stack                    every process of every node
    raylite stack --actor Trainer    one actor, by id, name or class
    raylite stack --node pi-3 --pid 4242
"""
_PLUMBING = re.compile(r"/raylite/(_worker/[\w/]+|_client/service)\.py$|^<string>$|/threading\.py$")
_LOOP = re.compile(r"/asyncio/(base_events|events)\.py$|/selectors\.py$")
_SHOWN_PROCESSES = 8
_SHOWN_TASKS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inspecting.add_node_flag(parser)
    add("--pid", type=int, help="only the process with this pid")
    add("--worker", metavar="ID", help="only the worker with this id")
    add("--actor", metavar="ACTOR", help="only the actor with this id, name or class")
    add("--task", metavar="ID", help="only the worker that runs this task")
    add("--all", action="store_true", help="show raylite's own frames and threads too")
    inspecting.add_inspecting_flags(parser, _EXAMPLES)


def run(options: dict[str, Any]) -> None:
    from raylite.util.state import get_stacks

    with inspecting.attached(options):
        actor = options["actor"]
        wanted = {
            "pid": options["pid"],
            "worker_id": options["worker"],
            "task_id": options["task"],
            "actor_id": None if actor is None else inspecting.find_actor_id(actor, options),
        }
        node_id = inspecting.chosen_node_id(options)
        stacks = get_stacks(node_id=node_id, timeout=options["timeout"], **wanted)
    named = [f"{key} {value}" for key, value in wanted.items() if value is not None]
    if not stacks and (named or stacks.gaps):
        problem = [f"Nothing with the {' and '.join(named)} is running."] if named else []
        raise Failure(" ".join([*problem, *stacks.gaps]))
    for gap in stacks.gaps:
        warn(gap)
    if options["json"]:
        inspecting.print_json(stacks)
    else:
        print(_describe(stacks, options["all"]) or "No worker or driver is running.")


def _describe(stacks: list[dict[str, Any]], shows_all: bool) -> str:
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for row in sorted(stacks, key=lambda row: (row["title"] == "idle", row["title"] != "driver")):
        alike.setdefault((row["title"], *_body(row, shows_all)), []).append(row)
    blocks = []
    for (title, *body), rows in alike.items():
        heading = text.safe(title) + (f" ({len(rows)} alike)" if len(rows) > 1 else "")
        who = text.table(map(_who, rows if shows_all else rows[:_SHOWN_PROCESSES]))
        if len(who) < len(rows):
            who.append(f"and {len(rows) - len(who)} more, which --all lists")
        blocks.append("\n".join([heading, *text.indented([*who, *body])]))
    return "\n\n".join(blocks)


def _who(row: dict[str, Any]) -> list[str]:
    tasks = [f"{task['name']}() {task['task_id']}" for task in row["tasks"][:_SHOWN_TASKS]]
    if len(tasks) < len(row["tasks"]):
        tasks.append("and more")
    doing = f"runs {', '.join(tasks)}" if tasks else ""
    if row["actor_id"]:
        doing = f"id {row['actor_id']}, {doing or 'has no call'}"
    state = row["process_state"] + ", holding the GIL" * row["holds_gil"]
    return [f"pid {row['pid']}", f"on {row['node_id'][:12]} ({row['node_name']})", state, doing]


def _body(row: dict[str, Any], shows_all: bool) -> list[str]:
    lines = [f"No stack: {text.safe(row['problem'])}"] if row["problem"] else []
    alike: dict[tuple[str, ...], list[str]] = {}
    for thread in row["threads"]:
        if frames := thread["frames"] if shows_all else _users_part(thread["frames"]):
            shown = tuple(line for frame in frames for line in _frame(frame))
            alike.setdefault(shown, []).append(_name(thread))
    for shown, names in alike.items():
        others = f" and {len(names) - 1} alike" if len(names) > 1 else ""
        lines += [f"{text.safe(names[0])}{others}, most recent call last:", *text.indented(shown)]
    return lines


def _users_part(frames: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out the frames by which raylite has come to run a call, or waits for one."""
    if not any("/raylite/" in f["file"] and _PLUMBING.search(f["file"]) for f in frames):
        return frames
    for index, frame in enumerate(frames):
        if not (_PLUMBING.search(frame["file"]) or _LOOP.search(frame["file"])):
            return frames[index:]
    return []


def _name(thread: dict[str, Any]) -> str:
    if thread["is_main"]:
        return "Main thread"
    if thread["thread_id"] is None:
        return f"Coroutine {thread['name']}"
    return f"Thread {thread['name'] or hex(thread['thread_id'])}"


def _frame(frame: dict[str, Any]) -> list[str]:
    place = f'File "{frame["file"]}", line {frame["line"] or "?"}, in {frame["function"]}'
    source = frame.get("source")
    return [text.safe(place), *([f"  {text.safe(source)}"] if source else [])]
