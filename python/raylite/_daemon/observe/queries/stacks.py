"""The Python stacks of this node's workers and drivers, and what each is running.

Each process's service thread is asked. For a worker that stays silent, `stack_dumps` takes over.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._base.exits import process_state
from raylite._base.limits import describe_failure
from raylite._core.scheduler.records import Process, Worker
from raylite._daemon.observe.explanations import running_tasks, title_of
from raylite._daemon.observe.stack_dumps import NoStack, Threads, capture

if TYPE_CHECKING:
    from raylite._daemon.cluster_requests import Later, Reply
    from raylite._daemon.node import Node

_ASK_S = 0.1
_DRIVER_S = 1.5
_POLL_S = 0.02
_SHOWN_TASKS = 100
_SOURCE_BYTES = 4 << 20


def answer(node: Node, wanted: dict[str, Any], patience_s: float) -> Later:
    """`wanted` may give a pid, worker_id, actor_id or task_id."""
    workers = [w for w in node.workers.processes if w.has_started and w.thread_of is None]
    drivers = node.drivers.programs()
    processes = [each for each in (*drivers, *workers) if _matches(_identify(node, each), wanted)]
    return _Survey(node, processes, patience_s).start


class _Survey:
    def __init__(self, node: Node, processes: list[Process], patience_s: float) -> None:
        self._node = node
        self._rows = {each: _identify(node, each) for each in processes}
        self._silent = set(processes)  # Changed on the loop and on the helper thread.
        self._lock = threading.Lock()
        self._deadline = time.monotonic() + patience_s

    def start(self, reply: Reply) -> None:
        self._node.stack_listeners.add(self._heard)
        self._node.threads.run_alone(self._gather, partial(self._finish, reply))

    def _ask(self) -> None:
        for process in self._rows:
            if process.peer is not None and process.peer.is_open:
                self._node.outbox.notify(process, "stacks")

    def _heard(self, process: Process, threads: Threads) -> None:
        # All that it finished before has been heard of, so the tasks match the stacks.
        self._settle(process, {**_identify(self._node, process), "threads": threads})

    def _settle(self, process: Process, news: dict[str, Any]) -> None:
        with self._lock:
            if process in self._silent:
                self._rows[process].update(news)
                self._silent.remove(process)

    def _finish(self, reply: Reply, _: None, error: Exception | None) -> None:
        self._node.stack_listeners.remove(self._heard)
        if error is not None:
            for process in list(self._silent):
                self._settle(process, {"problem": describe_failure("get its stack", error)})
        reply([row for each, row in self._rows.items() if row["threads"] or each.is_alive])

    def _gather(self) -> None:
        states = {each: process_state(each.pid) for each in self._rows}  # Before they are woken.
        self._node.threads.call_on_loop(self._ask)
        started_at = time.monotonic()
        captures = {each: capture(each.pid) for each in self._rows if isinstance(each, Worker)}
        while self._silent:
            time.sleep(_POLL_S)
            waited_s = time.monotonic() - started_at
            for process in self._rows if waited_s > _ASK_S else ():
                if process not in self._silent:
                    continue
                is_late = time.monotonic() > self._deadline
                try:
                    if not isinstance(process, Worker):
                        if is_late or waited_s > _DRIVER_S:
                            raise NoStack("It did not answer. It is stopped, or holds the GIL.")
                    elif (excuse := next(captures[process])) and is_late:
                        raise NoStack(excuse)
                except StopIteration as end:
                    self._settle(process, {"threads": end.value[0], "holds_gil": end.value[1]})
                except NoStack as problem:
                    self._settle(process, {"problem": str(problem)})
                except OSError as error:
                    self._settle(process, {"problem": describe_failure("get its stack", error)})
        sources: dict[str, list[bytes]] = {}
        for process, row in self._rows.items():
            threads = sorted(row["threads"], key=lambda t: (not t["is_main"], not t["thread_id"]))
            row["threads"] = [_with_source(thread, sources) for thread in threads]
            row["process_state"] = states[process]


def _identify(node: Node, process: Process) -> dict[str, Any]:
    worker = process if isinstance(process, Worker) else None
    actor = worker and worker.actor
    tasks = [] if worker is None else running_tasks(worker)[:_SHOWN_TASKS]
    return {
        "node_id": node.node_id,
        "node_name": node.agent.me.facts["name"],
        "ip": node.ip,
        "worker_id": node.history.worker_id(process.number),
        "pid": process.pid,
        "job_id": (process.job if worker is None else worker.pool.job).settings["job_id"],
        "actor_id": actor.record.binary().hex() if actor else None,
        "class_name": actor.class_name if actor else None,
        "title": "driver" if worker is None else title_of(worker),
        "tasks": [{"task_id": t.result.binary().hex(), "name": t.definition.name} for t in tasks],
        "process_state": None,
        "holds_gil": False,
        "problem": None,
        "threads": [],
    }


def _matches(row: dict[str, Any], wanted: dict[str, Any]) -> bool:
    task_ids = [task["task_id"] for task in row["tasks"]]
    return all(v in task_ids if k == "task_id" else row[k] == v for k, v in wanted.items())


def _with_source(thread: dict[str, Any], sources: dict[str, list[bytes]]) -> dict[str, Any]:
    frames = [{**f, "source": _source(sources, f["file"], f["line"])} for f in thread["frames"]]
    return {**thread, "frames": frames}


def _source(sources: dict[str, list[bytes]], path: str, number: int | None) -> str | None:
    if path not in sources:
        sources[path] = []
        if os.path.isabs(path) and path.endswith(".py") and os.path.isfile(path):
            with suppress(OSError), open(path, "rb") as file:
                sources[path] = file.read(_SOURCE_BYTES).splitlines()
    if number is None or not 0 < number <= len(sources[path]):
        return None
    return sources[path][number - 1].decode(errors="replace").strip()[:200]
