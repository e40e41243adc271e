"""The Python stacks of this node's workers and drivers, and what each is running.

Each process's service thread is asked. For a worker that stays silent, `stack_dumps` takes over.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from raylite._base.exits import process_state
from raylite._base.limits import describe_failure
from raylite._core.node.outbox import Outbox
from raylite._core.scheduler.records import Member, Process, Worker
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.member.agent import Agent
from raylite._daemon.observe.event_history import EventHistory, job_id
from raylite._daemon.observe.explanations import running_tasks, title_of
from raylite._daemon.queries.fan_out import StackListener
from raylite._daemon.queries.stack_dumps import NoStack, capture
from raylite._daemon.threads import Threads
from raylite._protocol import queries
from raylite._protocol.query import Row
from raylite._protocol.requests import Later, Reply

_ASK_S = 0.1
_DRIVER_S = 1.5
_POLL_S = 0.02
_SHOWN_TASKS = 100
_SOURCE_BYTES = 4 << 20


class Stacks:
    def __init__(
        self,
        threads: Threads,
        outbox: Outbox,
        agent: Agent,
        history: EventHistory,
        listeners: set[StackListener],
    ) -> None:
        self.threads = threads
        self.outbox = outbox
        self.listeners = listeners
        self._workers = agent.cluster.scheduler.local.workers
        self._facts = agent.bus.me.facts
        self._jobs = agent.jobs
        self._history = history

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(queries.GetStacks, self._get)

    def _get(self, _: Member, wanted: dict[Any, int | str], patience_s: float) -> Later[list[Row]]:
        workers = [each for each in self._workers if each.has_started and each.thread_of is None]
        candidates = *self._jobs.programs(), *workers
        processes = [each for each in candidates if _matches(self.identify(each), wanted)]
        return _Collection(self, processes, patience_s).start

    def identify(self, process: Process) -> dict[str, Any]:
        worker = process if isinstance(process, Worker) else None
        actor = worker and worker.actor
        tasks = [] if worker is None else running_tasks(worker)[:_SHOWN_TASKS]
        return {
            "node_id": self._facts["node_id"],
            "node_name": self._facts["name"],
            "ip": self._facts["ip"],
            "worker_id": self._history.worker_id(process.number),
            "pid": process.pid,
            "job_id": job_id(process.job if worker is None else worker.pool.job),
            "actor_id": actor.record.binary().hex() if actor else None,
            "class_name": actor.class_name if actor else None,
            "title": "driver" if worker is None else title_of(worker),
            "tasks": [
                {"task_id": t.result.binary().hex(), "name": t.definition.name} for t in tasks
            ],
            "process_state": None,
            "holds_gil": False,
            "problem": None,
            "threads": [],
        }


class _Collection:
    """One query's wait for the stacks of some processes."""

    def __init__(self, stacks: Stacks, processes: list[Process], patience_s: float) -> None:
        self._stacks = stacks
        self._rows = {each: stacks.identify(each) for each in processes}
        # The processes that have not answered. Both the loop and the helper thread change this set.
        self._silent = set(processes)
        self._lock = threading.Lock()
        self._deadline = time.monotonic() + patience_s

    def start(self, reply: Reply[list[Row]]) -> None:
        self._stacks.listeners.add(self._heard)
        self._stacks.threads.run_alone(self._gather, partial(self._finish, reply))

    def _ask(self) -> None:
        for process in self._rows:
            if process.peer is not None and process.peer.is_open:
                self._stacks.outbox.notify(process, "stacks")

    def _heard(self, process: Process, threads: list[Row]) -> None:
        # The process's earlier results have been handled by now, so its tasks match its stacks.
        self._settle(process, {**self._stacks.identify(process), "threads": threads})

    def _settle(self, process: Process, news: dict[str, Any]) -> None:
        with self._lock:
            if process in self._silent:
                self._rows[process].update(news)
                self._silent.remove(process)

    def _finish(self, reply: Reply[list[Row]], _: None, error: Exception | None) -> None:
        self._stacks.listeners.remove(self._heard)
        if error is not None:
            for process in list(self._silent):
                self._settle(process, {"problem": describe_failure("get its stack", error)})
        reply([row for each, row in self._rows.items() if row["threads"] or each.is_alive])

    def _gather(self) -> None:
        # Read the states first, since the request for stacks wakes each process.
        states = {each: process_state(each.pid) for each in self._rows}
        self._stacks.threads.call_on_loop(self._ask)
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
