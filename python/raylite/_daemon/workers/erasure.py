"""Removes what a submitted job has left on this machine, once that job is deleted.

As a job's workers start, the node lists their files in a manifest for that job and session. A line
is a pattern for files in the session's folder, or "cache/" and the key of an entry in the cache.
Manifests outlive the node, so one that was away at a deletion catches up when it joins. What is in
use stays listed, and is tried again.

All I/O runs on the thread that writes the logs, and so follows a worker's last output.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from raylite._base.sessions import Session, private_folder
from raylite._protocol.jobs import log_name, settings_name, submitted_id

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Job, Worker
    from raylite._daemon.node import Node

_CACHE = "cache/"
_SETUP_LOG = "logs/runtime_env-"
_RETRY_S = 1.0
_EXIT_POLL_S = 0.02


class Erasure:
    """A job is known here by the job id of its supervisor, which no later job has."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._root = os.path.dirname(node.session.path)
        # No later node belongs to the cluster of a local session.
        parent = node.session.path if node.membership is None else self._root
        self._folder = f"{parent}/job-files-v1-{os.geteuid()}"
        self._cluster_id = "local" if node.membership is None else node.membership.cluster_id
        self._noted_jobs: WeakSet[Job] = WeakSet()
        self._retried: set[str] = set()
        node.agent.bus.handlers["job_deleted"] = lambda _, job: self.job_deleted(job)

    def note_worker(self, worker: Worker) -> None:
        self._note(worker.pool.job, _files_of(worker))

    def note_setup(self, job: Job, keys: list[str], log: str) -> None:
        self._note(job, [f"logs/{os.path.basename(log)}", *(_CACHE + key for key in keys)])

    def catch_up(self) -> None:
        """The node has joined a head, and may have missed deletions."""

        def ask(manifests: list[tuple[str, str, str]] | None, _: Exception | None) -> None:
            if manifests:
                self._erase_if_deleted({job_id for _, job_id, _ in manifests})

        if self._node.membership is not None:
            self._node.output.after_writes(partial(self._manifests, "*"), ask)

    def job_deleted(self, job: dict[str, Any], done: Callable[[], None] = lambda: None) -> None:
        """`job` has fields of its record, which name its main files even if no manifest does."""
        from raylite._base.env_cache import package_keys
        from raylite._protocol.runtime_env import digests_in

        job_id, session = job["supervisor_job_id"], os.path.dirname(job["log_folder"] or "")
        if digests := digests_in(job["runtime_env"]):
            keys = [_CACHE + key for each in digests for key in package_keys(job_id, each)]
            self._run(partial(self._append, job_id, self._node.session.name, keys))
        if os.path.dirname(session) == self._root:
            lines = _supervisor_files(job["submission_id"], job_id)
            self._run(partial(self._append, job_id, os.path.basename(session), lines))

        def forget() -> None:  # By now its workers have ended, and add no more rows.
            job_ids = job_id, job["job_id"], *job.get("earlier_job_ids", ())
            self._node.history.forget_jobs({each for each in job_ids if isinstance(each, str)})
            done()

        self._erase(job_id, forget)

    def _note(self, job: Job, lines: Iterable[str]) -> None:
        if (job_id := submitted_id(job.settings)) is not None:
            self._run(partial(self._append, job_id, self._node.session.name, list(lines)))
            if job not in self._noted_jobs:  # A detached actor may outlive the deletion.
                self._noted_jobs.add(job)
                self._erase_if_deleted({job_id})

    def _erase_if_deleted(self, job_ids: set[str]) -> None:
        def erase(deleted: list[str]) -> None:
            for job_id in deleted:
                self._erase(job_id)

        self._node.agent.ask_head(erase, "deleted_jobs", list(job_ids))

    def _erase(self, job_id: str, done: Callable[[], None] = lambda: None) -> None:
        node = self._node
        owners = {each: submitted_id(each.pool.job.settings) for each in node.workers.processes}
        if any(worker.is_leaving and owner == job_id for worker, owner in owners.items()):
            node.loop.later(_EXIT_POLL_S, partial(self._erase, job_id, done))
            return
        self._noted_jobs -= {
            job for job in self._noted_jobs if submitted_id(job.settings) == job_id
        }
        if node.workers.setups is not None:
            node.workers.setups.release(job_id)
        in_use = {line: owner for worker, owner in owners.items() for line in _files_of(worker)}

        def retry() -> None:
            self._retried.remove(job_id)
            self._erase(job_id)

        def finish(has_leftovers: bool) -> None:
            if has_leftovers and job_id not in self._retried:
                self._retried.add(job_id)
                node.loop.later(_RETRY_S, retry)
            done()

        self._run(partial(self._remove_listed, job_id, in_use), finish)

    def _run(self, work: Callable[[], Any], then: Callable[[Any], None] = lambda _: None) -> None:
        def done(result: Any, error: Exception | None) -> None:
            if error is not None:
                self._node.report_failure("list or remove a submitted job's files", error)
            then(result)

        self._node.output.after_writes(work, done)

    # On the thread.

    def _append(self, job_id: str, session_name: str, lines: list[str]) -> None:
        private_folder(self._folder)
        with open(f"{self._folder}/{self._cluster_id}.{job_id}.{session_name}", "a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def _manifests(self, job_pattern: str) -> list[tuple[str, str, str]]:
        """Return those of this node and of ended ones, each with its job and its session."""
        found = []
        for path in _matching(f"{self._cluster_id}.{job_pattern}.*", self._folder):
            _, job_id, name = os.path.basename(path).split(".", 2)
            if name == self._node.session.name or not Session(f"{self._root}/{name}").is_live():
                found.append((path, job_id, name))
        return found

    def _remove_listed(self, job_id: str, in_use: dict[str, str | None]) -> bool:
        """Return whether something is left."""
        has_leftovers = False
        for path, _, name in self._manifests(job_id):
            owners = in_use if name == self._node.session.name else {}
            # Another node on this machine may be quicker.
            with suppress(FileNotFoundError), open(path, "r+") as file:
                lines = dict.fromkeys(file.read().split())
                left = [line for line in lines if not self._settle(job_id, name, line, owners)]
                if left:
                    has_leftovers = True
                    file.seek(0)
                    file.writelines(f"{line}\n" for line in left)
                    file.truncate()
                else:
                    os.unlink(path)
        return has_leftovers

    def _settle(
        self, job_id: str, session_name: str, line: str, owners: dict[str, str | None]
    ) -> bool:
        """Remove what a line names. Return False if that has to wait."""
        if line in owners:  # A file that another job's worker has is no longer this job's.
            return owners[line] != job_id
        if line.startswith((_CACHE, _SETUP_LOG)) and job_id in owners.values():
            return False  # A set-up may be about to make it.
        if line.startswith(_CACHE):
            from raylite._base.env_cache import Cache

            return Cache(self._root, lambda: None).erase(line.removeprefix(_CACHE))
        folder, pattern = os.path.split(line)
        for path in _matching(pattern, f"{self._root}/{session_name}/{folder}"):
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(path)
        return True


def _matching(pattern: str, folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder) if fnmatchcase(name, pattern)]
    except FileNotFoundError:
        return []


def _files_of(worker: Worker) -> Iterable[str]:
    settings = worker.pool.job.settings
    yield f"logs/worker-{worker.number}.*"
    if "supervises" in settings:
        yield from _supervisor_files(settings["supervises"], settings["job_id"])


def _supervisor_files(submission_id: str, job_id: str) -> list[str]:
    return [f"logs/{log_name(submission_id)}", settings_name(job_id)]
