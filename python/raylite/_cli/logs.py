"""List the logs of every node, or print one.

A worker has a log for its stdout and one for its stderr. A task's log is the whole log of the
worker that ran it. Rotated backups are read as part of their log.
"""

from __future__ import annotations

import argparse
import codecs
import json
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from raylite._base import text
from raylite._base.commands import Failure, warn
from raylite._base.log_reader import is_plain_name
from raylite._base.memory import format_bytes
from raylite._cli import inspecting
from raylite._client import state_queries
from raylite._client.runtime import require_runtime
from raylite._protocol import queries

_EXAMPLES = """
    raylite logs                          list every node's logs, and who wrote them
    raylite logs daemon.log --node pi-3   a node's reports and deaths
    raylite logs --actor Trainer -f       follow an actor, also through restarts
    raylite logs --task ID --err          the stderr of the worker that ran a task
    raylite logs --pid 4242 --tail -1     all that a worker has printed
"""
_TAIL = 1000
_SUBJECTS = ("pid", "worker", "actor", "task", "job")
_ERROR_HANDLERS = ("strict", "replace", "ignore", "backslashreplace")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("words", metavar="FILE", nargs="*", help="a log's name, or a pattern such as '*.err'")
    inspecting.add_node_flag(parser, "--node-id", "-id", "--node-ip", "-ip")
    add("--pid", "-pid", type=int, help="the worker with this pid")
    add("--worker", metavar="ID", help="the worker with this id")
    add("--actor", metavar="ACTOR", help="the actor with this id, name or class")
    add("--task", metavar="ID", help="the worker that ran this task")
    add("--attempt-number", metavar="N", type=int, help="of the task, from 0 (default: the last)")
    add("--job", metavar="ID", help="the submitted job with this id")
    add("--err", action="store_true", help="the worker's stderr, not its stdout")
    add("-f", "--follow", action="store_true", help="go on as the log grows")
    add("--tail", metavar="N", type=int, help=f"the last N lines; -1 for all (default: {_TAIL})")
    # For Ray's spellings, such as `logs actor --id ID`.
    add("--id", "-a", help=argparse.SUPPRESS)
    add("--interval", type=inspecting.seconds, help=argparse.SUPPRESS)
    add("--encoding", type=_encoding, help=argparse.SUPPRESS)
    add("--encoding-errors", default="replace", choices=_ERROR_HANDLERS, help=argparse.SUPPRESS)
    inspecting.add_inspecting_flags(parser, _EXAMPLES)


def run(options: dict[str, Any]) -> None:
    from raylite.util.state import get_log

    pattern = _take_words(options)
    with inspecting.attached(options):
        node_id = inspecting.chosen_node_id(options)
        subject = _subject(options, node_id)
        if subject is None:
            subject = _choose_file(pattern, node_id, options)
        if subject is None:
            return
        tail = _TAIL if options["tail"] is None else options["tail"]
        chunks = get_log(
            **subject,
            follow=options["follow"],
            tail=tail,
            timeout=options["timeout"],
            suffix="err" if options["err"] else "out",
            encoding=None,
            _interval=options["interval"],
        )
        line_count = _print(chunks, options)
    if line_count is None and not options["json"]:
        other = "" if options["err"] or "filename" in subject else " --err shows its stderr."
        print(f"(It is empty.{other})", file=sys.stderr)
    elif line_count == _TAIL and options["tail"] is None and not options["follow"]:
        print(f"(These are the last {_TAIL} lines. --tail -1 shows all.)", file=sys.stderr)


def _take_words(options: dict[str, Any]) -> str | None:
    """Check what is named, and return the pattern of files if the user gave one."""
    words = list(options["words"])
    if words and words[0] in ("cluster", *_SUBJECTS[1:]):
        kind = words.pop(0)
        if kind != "cluster" and options["pid"] is None:
            options[kind] = options.pop("id") or (words.pop(0) if words else options[kind])
            if options[kind] is None:
                raise ValueError(f"Say which {kind}, with --{kind} ID.")
    named = [f"--{each}" for each in _SUBJECTS if options[each] is not None] + words
    if options.get("id") is not None:
        raise ValueError("Say whose id that is: --worker, --actor, --task or --job.")
    if len(named) > 1:
        raise ValueError(f"Name one log, not {' and '.join(named)}. Put a pattern in quotes.")
    if words and not is_plain_name(words[0]):
        raise ValueError(f"{words[0]!r} is not the name of a log. `raylite logs` lists them.")
    if options["attempt_number"] is not None and options["task"] is None:
        raise ValueError("--attempt-number applies only with --task.")
    if options["err"] and (words or not named or options["job"]):
        raise ValueError("--err applies only with --pid, --worker, --actor or --task.")
    return words[0] if words else None


def _subject(options: dict[str, Any], node_id: str | None) -> dict[str, Any] | None:
    from raylite.util.state import list_tasks

    if options["actor"] is not None:
        return {"actor_id": inspecting.find_actor_id(options["actor"], options)}
    if options["task"] is not None:
        attempt = options["attempt_number"]
        if attempt is None:
            rows = inspecting.listed(
                list_tasks, options, filters=[("task_id", "=", options["task"])]
            )
            if not rows:
                raise Failure(f"No task {options['task']!r} is known. See `raylite list tasks`.")
            attempt = max(row.attempt_number for row in rows)
        return {"task_id": options["task"], "attempt_number": attempt}
    for flag, key in (("pid", "pid"), ("worker", "worker_id"), ("job", "submission_id")):
        if options[flag] is not None:
            return {key: options[flag], "node_id": node_id}
    return None


def _choose_file(
    pattern: str | None, node_id: str | None, options: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the one file that is meant, or else list those that match."""
    files = _list_files(node_id, options)
    if pattern is not None:
        exact = [file for file in files if file["name"] == pattern]
        files = exact or [file for file in files if fnmatchcase(file["name"], pattern)]
        if not files:
            raise Failure(_describe_absence(pattern, node_id, options))
        on_head = [file for file in exact if file["is_head_node"]]
        if len(files) > 1 and on_head:
            print("(This is the head's. --node chooses another.)", file=sys.stderr)
        if len(chosen := on_head or files) == 1:
            return {"node_id": chosen[0]["node_id"], "filename": chosen[0]["name"]}
    if options["follow"] or options["tail"] is not None:
        problem = f"{text.counted(len(files), 'log')} to choose from. Name one, and its --node:"
        raise Failure("\n".join([problem, *text.indented(_table(files[:20]))]))
    if options["json"]:
        inspecting.print_json(files)
    else:
        inspecting.print_lines(_table(files))
    return None


def _describe_absence(pattern: str, node_id: str | None, options: dict[str, Any]) -> str:
    """A node that has removed a log of that name says so."""
    query, timeout_s = queries.LocateLog(pattern, 0), options["timeout"]
    answers, _ = state_queries.ask(require_runtime(), query, node_id=node_id, timeout_s=timeout_s)
    problems = (problem for _, problem, _ in answers.values() if problem)
    return next(problems, f"No log matches {pattern!r}. `raylite logs` lists them.")


def _list_files(node_id: str | None, options: dict[str, Any]) -> list[dict[str, Any]]:
    from raylite.util.state._logs import natural_order

    runtime, timeout_s = require_runtime(), options["timeout"]
    answers, gaps = state_queries.ask(
        runtime, queries.ListLogs(), node_id=node_id, timeout_s=timeout_s
    )
    if not answers:
        raise Failure(" ".join(gaps.values()))
    files = []
    for node in inspecting.all_nodes(options):
        found, problem, writers = answers.get(node["NodeID"], ((), gaps.get(node["NodeID"]), {}))
        if problem:
            warn(problem)
        for name, size, time_s in sorted(found or (), key=lambda file: natural_order(file[0])):
            pid, title = writers.get(name.partition(".")[0], (None, None))
            files.append(
                {
                    "node_id": node["NodeID"],
                    "node_name": node["NodeName"],
                    "is_head_node": node["IsHead"],
                    "name": name,
                    "size_bytes": size,
                    "time_ms": int(time_s * 1000),
                    "pid": pid,
                    "writer": title,
                }
            )
    return files


def _table(files: list[dict[str, Any]]) -> list[str]:
    rows = [
        (
            *(file["node_id"][:12], file["node_name"], file["name"]),
            *(format_bytes(file["size_bytes"]), text.ago(file["time_ms"])),
            *(file["pid"], file["writer"]),
        )
        for file in files
    ]
    return text.table(rows, ("node", "node name", "log", "size", "changed", "pid", "writer"))


def _print(chunks: Iterator[bytes], options: dict[str, Any]) -> int | None:
    """Return the count of lines, or None if there was nothing. A pipe gets the bytes unchanged."""
    is_raw = not (options["json"] or options["encoding"] or sys.stdout.isatty())
    decoder = codecs.getincrementaldecoder(options["encoding"] or "utf-8")
    decode, line_count, unfinished = decoder(options["encoding_errors"]).decode, None, ""
    shown = text.safe_in_colour if sys.stdout.isatty() else str
    for chunk in chunks:
        line_count = (line_count or 0) + chunk.count(b"\n")
        if is_raw:
            sys.stdout.buffer.write(chunk)
        elif options["json"]:
            *lines, unfinished = (unfinished + decode(chunk)).split("\n")
            sys.stdout.writelines(f"{json.dumps({'line': line})}\n" for line in lines)
        else:
            sys.stdout.write(shown(decode(chunk)))
        sys.stdout.flush()
    if unfinished := unfinished + decode(b"", True):
        print(json.dumps({"line": unfinished}) if options["json"] else shown(unfinished))
    return line_count


def _encoding(name: str) -> str:
    try:
        b"\0\0\0\0".decode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding. Try utf-8.") from None
    return name
