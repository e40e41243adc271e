"""The logs of any node, by name or by what wrote them."""

from __future__ import annotations

import codecs
import re
import time
import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from raylite._base.log_reader import is_plain_name
from raylite._base.validators import require
from raylite._client.runtime import Runtime
from raylite._client.state_queries import ask, reach
from raylite._protocol import queries, requests
from raylite._protocol.jobs import log_name
from raylite.util.state._asking import check_timeout
from raylite.util.state._lists import list_actors, list_tasks, list_workers
from raylite.util.state.exception import RayStateApiException

_INTERVAL_S = 0.2
_GROUPS = {
    "daemon": "daemon.log*",
    "worker_out": "worker-*.out*",
    "worker_err": "worker-*.err*",
    "job": "job-*.log*",
    "internal": "*",
}
_ANSI_CODE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_UNFINISHED_CODE = re.compile(rb"\x1b(\[[0-?]{0,40})?\Z")


class _Log(NamedTuple):
    node_id: str
    name: str
    is_workers: bool = False  # A worker's log appears at its first output, and ends with it.


def list_logs(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    glob_filter: str | None = None,
    timeout: float = 30,
) -> dict[str, list[str]]:
    """Return the names of a node's logs, by default the head's, in groups such as "worker_out"."""
    with reach(address, check_timeout(timeout)) as runtime:
        node_id = _choose_node(runtime, node_id, node_ip, timeout)
        files, _ = _ask(runtime, node_id, timeout, queries.ListLogs())
    groups: dict[str, list[str]] = {}
    for name in sorted((name for name, _, _ in files), key=natural_order):
        if fnmatchcase(name, glob_filter or "*"):
            group = next(group for group, glob in _GROUPS.items() if fnmatchcase(name, glob))
            groups.setdefault(group, []).append(name)
    return groups


def get_log(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    pid: int | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = 30,
    suffix: str = "out",
    encoding: str | None = "utf-8",
    errors: str | None = "strict",
    submission_id: str | None = None,
    attempt_number: int = 0,
    _interval: float | None = None,
    filter_ansi_code: bool = False,
    *,
    worker_id: str | None = None,
) -> Iterator[Any]:
    """Yield a log in pieces, its rotated backups first: text, or bytes if `encoding` is None.

    Args:
        filename: A name from `list_logs`, on the node that `node_id` or `node_ip` gives, or else
            on the head. Give this or one of the next five.
        actor_id, task_id, pid, worker_id: The whole log of that worker, which for a task includes
            the other tasks that it ran. `suffix` is "out" or "err".
        submission_id: The output of a submitted job.
        follow: Goes on as the log grows. A worker's log ends with the worker, and an actor's log
            goes on after a restart.
        tail: How many lines from the end to begin with, or -1 for all.
        timeout: Seconds to wait for each answer of a node.
    """
    given = {
        "filename": filename,
        "actor_id": actor_id,
        "task_id": task_id,
        "pid": pid,
        "worker_id": worker_id,
        "submission_id": submission_id,
    }
    key, value = _check(given, tail, suffix)
    decoder = encoding and codecs.getincrementaldecoder(encoding)(errors or "strict")
    with reach(address, check_timeout(timeout)) as runtime:
        reader = _Reader(address, runtime, suffix, timeout, follow and (_interval or _INTERVAL_S))
        if key == "filename" or node_id or node_ip:
            node_id = _choose_node(runtime, node_id, node_ip, timeout)
        if key == "filename":
            assert node_id is not None
            chunks = reader.read(_Log(node_id, value), tail)
        elif key == "actor_id":
            chunks = reader.read_actor(value, tail)
        elif key == "task_id":
            chunks = reader.read(reader.of_task(value, attempt_number), tail)
        elif key == "pid":
            chunks = reader.read(reader.of_pid(value, node_id), tail)
        elif key == "worker_id":
            chunks = reader.read(reader.of_worker(value), tail)
        else:
            chunks = reader.read(reader.of_job(value), tail)
        for chunk in _without_ansi_codes(chunks) if filter_ansi_code else chunks:
            if piece := decoder.decode(chunk) if decoder else chunk:
                yield piece
        if decoder and (piece := decoder.decode(b"", True)):
            yield piece


def natural_order(name: str) -> list[str]:
    """A key that puts worker-9 before worker-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _check(given: dict[str, Any], tail: int, suffix: str) -> tuple[str, Any]:
    named = [key for key, value in given.items() if value is not None]
    if len(named) != 1:
        raise ValueError(f"Give exactly one of {', '.join(given)}; got {named or 'none'}.")
    key, value = named[0], given[named[0]]
    if key == "pid":
        value = int(value) if isinstance(value, str) and value.isdecimal() else value
        require(key, value, (int,), "an integer")
    else:
        require(key, value, (str,), "a string")
    if key == "filename" and not is_plain_name(value):
        raise ValueError(f"{value!r} is not the name of a log. Give one that is listed, no path.")
    require("tail", tail, (int,), "an integer")
    if tail < -1:
        raise ValueError(f"tail must be a count of lines, or -1 for all, not {tail}.")
    if suffix not in ("out", "err"):
        raise ValueError(f"suffix must be 'out' or 'err', not {suffix!r}.")
    return key, value


class _Reader(NamedTuple):
    address: str | None
    runtime: Runtime
    suffix: str
    timeout_s: float
    interval_s: float  # 0 unless the reader follows the log.

    def read(self, log: _Log, tail: int) -> Iterator[bytes]:
        def question(query: queries.StateQuery[queries.LogAnswer]) -> tuple[Any, bool]:
            return _ask(self.runtime, log.node_id, self.timeout_s, query)

        start, _ = question(queries.LocateLog(log.name, tail))
        if start is None and not log.is_workers:
            raise RayStateApiException(
                f"The node {log.node_id[:12]} has no log {log.name!r}. `raylite logs` lists them."
            )
        place, left_bytes = start or (None, 0)
        while self.interval_s or left_bytes > 0:
            (data, place, has_gap), is_open = question(queries.ReadLog(log.name, place))
            if has_gap:
                warnings.warn(f"Part of {log.name} was rotated away unread.", stacklevel=3)
            if data:
                yield data if self.interval_s else data[:left_bytes]
                left_bytes -= len(data)
            elif not self.interval_s or (log.is_workers and not is_open):
                return
            else:
                time.sleep(self.interval_s)

    def read_actor(self, actor_id: str, tail: int) -> Iterator[bytes]:
        done = None
        while True:
            actor = self._rows(list_actors, "actor_id", actor_id)[0]
            if actor.worker_id not in (None, done):
                try:
                    yield from self.read(self.of_worker(actor.worker_id), -1 if done else tail)
                except RayStateApiException as error:
                    if not (self.interval_s and self._is_dead(actor.node_id)):
                        raise
                    warnings.warn(
                        str(error), stacklevel=3
                    )  # The actor may restart on another node.
                done = actor.worker_id
            elif done is None and (actor.state == "DEAD" or not self.interval_s):
                raise RayStateApiException(_not_begun(f"actor {actor_id}", actor.state))
            if actor.state == "DEAD" or not self.interval_s:
                return
            time.sleep(self.interval_s)

    def of_task(self, task_id: str, attempt_number: int) -> _Log:
        attempts = self._rows(list_tasks, "task_id", task_id)
        task = next((each for each in attempts if each.attempt_number == attempt_number), None)
        if task is None:
            known = sorted(each.attempt_number for each in attempts)
            raise RayStateApiException(
                f"The attempt {attempt_number} of the task {task_id} is not known, only {known}."
            )
        if task.worker_id is None:
            raise RayStateApiException(_not_begun(f"task {task_id}", task.state))
        return self.of_worker(task.worker_id)

    def of_pid(self, pid: int, node_id: str | None) -> _Log:
        workers = self._rows(list_workers, "pid", pid, node_id)
        if len(nodes := sorted({each.node_id[:12] for each in workers})) > 1:
            raise ValueError(f"The nodes {', '.join(nodes)} each have a pid {pid}. Name the node.")
        worker = max(workers, key=lambda each: (each.is_alive, each.worker_id))
        if worker.worker_type == "DRIVER":
            raise RayStateApiException(f"The pid {pid} is a driver's, which keeps its own output.")
        return self.of_worker(worker.worker_id)

    def of_worker(self, worker_id: str) -> _Log:
        if not re.fullmatch("[0-9a-f]{56}", worker_id):
            raise ValueError(f"{worker_id!r} is not a worker's id, which has 56 hex digits.")
        for node in self.runtime.client.request(requests.ListNodes(), timeout_s=self.timeout_s):
            if node["NodeID"][:48] == worker_id[:48]:
                name = f"worker-{int(worker_id[48:], 16)}.{self.suffix}"
                return _Log(_living_id(node), name, True)
        raise RayStateApiException(f"No node of this cluster had a worker {worker_id}.")

    def of_job(self, submission_id: str) -> _Log:
        name = log_name(submission_id)
        answers, gaps = ask(self.runtime, queries.LocateLog(name, 0), timeout_s=self.timeout_s)
        for node_id, (start, _, _) in answers.items():
            if start is not None:
                return _Log(node_id, name)
        problem = f"No living node has the output of a job {submission_id!r}."
        raise RayStateApiException(" ".join([problem, *gaps.values()]))

    def _is_dead(self, node_id: str) -> bool:
        nodes = self.runtime.client.request(requests.ListNodes(), timeout_s=self.timeout_s)
        return not any(node["Alive"] for node in nodes if node["NodeID"] == node_id)

    def _rows(self, listing: Any, key: str, value: Any, node_id: str | None = None) -> list[Any]:
        filters = [(key, "=", value), *([("node_id", "=", node_id)] if node_id else [])]
        rows = listing(self.address, filters, timeout=self.timeout_s, raise_on_missing_output=False)
        if not rows:
            kind = listing.__name__.removeprefix("list_")
            problem = (
                f"No {key} {value} is known. See `raylite list {kind}`; old ones are forgotten."
            )
            raise RayStateApiException(" ".join([problem, *rows.gaps]))
        return list(rows)


def _not_begun(what: str, its_state: str) -> str:
    return f"The {what} is {its_state} and has had no worker, so it has no log."


def _choose_node(runtime: Runtime, node_id: str | None, ip: str | None, timeout_s: float) -> str:
    key, value = ("NodeID", node_id) if node_id else ("NodeManagerAddress", ip)
    if not value:
        key, value = "IsHead", True  # type: ignore[assignment]
    nodes = [
        n
        for n in runtime.client.request(requests.ListNodes(), timeout_s=timeout_s)
        if n[key] == value
    ]
    nodes = [node for node in nodes if node["Alive"]] or nodes[-1:]
    if not nodes:
        raise RayStateApiException(f"There is no node {value}. `raylite status` lists them.")
    if len(nodes) > 1:
        raise ValueError(f"{len(nodes)} nodes have the address {ip}. Give node_id instead.")
    return _living_id(nodes[0])


def _living_id(node: dict[str, Any]) -> str:
    if not node["Alive"]:
        raise RayStateApiException(
            f"The node {node['NodeID'][:12]} is dead: {node['DeathReasonMessage']}. Its logs can "
            f"only be read on its machine, {node['NodeManagerAddress']}."
        )
    return str(node["NodeID"])


def _ask(
    runtime: Runtime, node_id: str, timeout_s: float, query: queries.StateQuery[queries.LogAnswer]
) -> tuple[Any, bool]:
    answers, gaps = ask(runtime, query, node_id=node_id, timeout_s=timeout_s)
    result, problem, writers = answers.get(node_id) or (None, gaps[node_id], {})
    if problem:
        raise RayStateApiException(problem)
    return result, bool(writers)


def _without_ansi_codes(chunks: Iterator[bytes]) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        data = _ANSI_CODE.sub(b"", held + chunk)
        end = match.start() if (match := _UNFINISHED_CODE.search(data)) else len(data)
        held = data[end:]
        yield data[:end]
    yield held
