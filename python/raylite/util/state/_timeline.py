"""`raylite.timeline`: what ran where and when, in the trace format that Perfetto opens."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from raylite._base.validators import require
from raylite._client import state_queries
from raylite._protocol import queries
from raylite.util.state._asking import ask, check_limit, check_timeout

Event = dict[str, Any]

_LANES_PER_PROCESS = 100_000


class _Slice(NamedTuple):
    start_ns: int
    end_ns: int
    task: bytes | None
    event: Event


def timeline(
    filename: str | os.PathLike[str] | None = None,
    *,
    address: str | None = None,
    limit: int | None = None,
    timeout: float = 30,
) -> list[Event] | None:
    """Return the recent tasks and spans as trace events, or write them to a JSON file.

    Args:
        filename: Where to write. Perfetto and chrome://tracing open the file.
        address: The cluster; by default this program's, or else "auto".
        limit: Only the latest so many tasks, and as many spans, of each node.
        timeout: Seconds that the nodes have to answer. A silent one gives a warning.
    """
    if filename is not None:
        require("filename", filename, (str, os.PathLike), "a path")
    with state_queries.reach(address, check_timeout(timeout)) as runtime:
        most = 1 << 30 if limit is None else check_limit(limit)
        nodes, _ = ask(runtime, queries.GetTimeline(most), timeout=timeout, is_strict=False)
    events = [
        event
        for number, node_id in enumerate(sorted(nodes), 1)
        for event in _node_events(number, node_id, *nodes[node_id])
    ]
    if filename is None:
        return events
    with open(filename, "w", encoding="utf-8") as file:
        file.write(json.dumps(events))
    return None


def _node_events(
    number: int, node_id: str, name: str, offset_ns: int, attempts: list[Any], spans: list[Any]
) -> list[Event]:
    slices: dict[int, list[_Slice]] = {}  # By process.
    titles: dict[int, str] = {}
    workers: dict[bytes | None, int] = {}
    for (
        task_name,
        worker,
        pid,
        actor_class,
        task,
        state,
        submitted_ns,
        start_ns,
        end_ns,
    ) in attempts:
        waited_ms = round(max(start_ns - submitted_ns, 0) / 1e6, 3)
        details = {"task_id": task.hex(), "state": state, "waited_ms": waited_ms}
        event = {"name": task_name, "cat": "task", "args": details}
        slices.setdefault(worker, []).append(_Slice(start_ns, end_ns, task, event))
        titles.setdefault(worker, f"{actor_class or 'worker'} (pid {pid})")
        workers.setdefault(task, worker)
    for worker, pid, is_driver, span_name, task, start_ns, end_ns, extra in spans:
        event = {
            "name": span_name,
            "cat": "span",
            "args": {"task_id": task and task.hex(), **extra},
        }
        if is_driver:  # In local mode, tasks run in the driver.
            worker = workers.get(task, worker)
        slices.setdefault(worker, []).append(_Slice(start_ns, end_ns, task, event))
        titles.setdefault(worker, f"{'driver' if is_driver else 'worker'} (pid {pid})")

    events = [_naming("process", number, 0, f"{name} ({node_id[:8]})")] if slices else []
    threads: dict[tuple[int, int], int] = {}
    for worker in sorted(slices):
        for lane, each in _in_lanes(slices[worker]):
            if (worker, lane) not in threads:
                # Perfetto takes a thread's id to be unique across processes.
                thread = threads[worker, lane] = number * _LANES_PER_PROCESS + len(threads)
                title = titles[worker] + (f" #{lane + 1}" if lane else "")
                events.append(_naming("thread", number, thread, title))
            # Whole microseconds: a double cannot hold finer ones, and slices would overlap.
            start_us, end_us = ((at + offset_ns) // 1000 for at in (each.start_ns, each.end_ns))
            place = {"ph": "X", "pid": number, "tid": threads[worker, lane]}
            events.append({**each.event, **place, "ts": start_us, "dur": max(end_us - start_us, 0)})
    return events


def _in_lanes(slices: list[_Slice]) -> Iterator[tuple[int, _Slice]]:
    """On one track, slices must nest. So calls that overlap in a process get a lane each."""
    lanes: list[list[_Slice]] = []  # In each, the slices that are still open, outermost first.
    for each in sorted(slices, key=lambda s: (s.start_ns, -s.end_ns)):
        for stack in lanes:
            while stack and stack[-1].end_ns <= each.start_ns:
                stack.pop()
        around = (
            index
            for index, stack in enumerate(lanes)
            if stack and stack[-1].task == each.task and stack[-1].end_ns >= each.end_ns
        )
        empty = (index for index, stack in enumerate(lanes) if not stack)
        lane = next(around, next(empty, len(lanes)))
        if lane == len(lanes):
            lanes.append([])
        lanes[lane].append(each)
        yield lane, each


def _naming(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
