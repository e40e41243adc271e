"""Removes what a submitted job has left on this machine, once that job is deleted.

As a job's workers start, the node lists their files in a manifest for that job and session. A line
is a pattern for files in the session's folder, or "cache/" and the key of an entry in the cache.
Manifests outlive the node, so a node that was away at a deletion catches up when it joins. Files
that are in use stay listed, and their removal is tried again. Logs that are gone for their age are
taken off the list.

All I/O runs on the thread that writes the logs, and so follows a worker's last output.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from weakref import WeakSet

from raylite._base.sessions import Session, private_folder
from raylite._core.cluster.cluster import Cluster
from raylite._core.node.loop import Loop
from raylite._core.scheduler.records import Job, Worker
from raylite._daemon.log import Log
from raylite._daemon.member.head_client import HeadClient
from raylite._daemon.observe.event_history import EventHistory
from raylite._daemon.observe.reports import Reports
from raylite._daemon.workers.log_retention import LogRetention, stem_of
from raylite._protocol import messages
from raylite._protocol.jobs import log_name, settings_name, submitted_id
from raylite._protocol.requests import Later, Reply
from raylite._protocol.runtime_env import digests_in
from raylite._protocol.specs import SubmissionRow

_CACHE = "cache/"
_SETUP_LOG = "logs/runtime_env-"
_NOTES_PER_COMPACTION = 200
_RETRY_S = 1.0
_EXIT_POLL_S = 0.02


class Erasure:
    """Identifies a submitted job by the job id of its supervisor, which no later job has."""

    def __init__(
        self,
        loop: Loop,
        log: Log,
        retention: LogRetention,
        session: Session,
        cluster: Cluster,
        head: HeadClient,
        history: EventHistory,
        reports: Reports,
        cluster_id: str | None,
    ) -> None:
        self._loop = loop
        self._log = log
        self._retention = retention
        self._session = session
        self._head = head
        self._history = history
        self._reports = reports
        self._scheduler = cluster.scheduler
        self._root = os.path.dirname(session.path)
        # No later node belongs to the cluster of a local session.
        self._is_local = cluster_id is None
        parent = session.path if self._is_local else self._root
        self._folder = f"{parent}/job-files-v1-{os.geteuid()}"
        self._cluster_id = cluster_id or "local"
        # Releases the locks on a job's entries in the cache.
        self.unlock_files: Callable[[str], None] = lambda job_id: None
        self._noted_jobs: WeakSet[Job] = WeakSet()
        self._retried: set[str] = set()
        self._grown: list[str] = []  # The job id of each note since the last compaction.
        cluster.bus.on(messages.JobDeleted, lambda _, job: self.job_deleted(job))

    def note_worker(self, worker: Worker) -> None:
        self._note(worker.pool.job, _files_of(worker))

    def note_setup(self, job: Job, keys: list[str], log: str) -> None:
        self._note(job, [f"logs/{os.path.basename(log)}", *(_CACHE + key for key in keys)])

    def catch_up(self) -> None:
        """The node has joined a head, and may have missed deletions."""

        def ask(manifests: list[tuple[str, str, str]] | None, _: Exception | None) -> None:
            if manifests:
                self._erase_if_deleted({job_id for _, job_id, _ in manifests})

        if not self._is_local:
            self._log.after_writes(partial(self._manifests, "*"), ask)

    def erase(self, job: SubmissionRow) -> Later[None]:
        return partial(self.job_deleted, job)

    def job_deleted(self, job: SubmissionRow, done: Reply[None] = lambda _: None) -> None:
        """Remove a deleted job's files. Its record names the main ones even if no manifest does."""
        job_id, session = job["supervisor_job_id"], os.path.dirname(job["log_folder"] or "")
        if digests := digests_in(job["runtime_env"]):
            self._run(partial(self._append_packages, job_id, digests))
        if os.path.dirname(session) == self._root:
            lines = _supervisor_files(job["submission_id"], job_id)
            self._run(partial(self._append, job_id, os.path.basename(session), lines))

        def forget() -> None:  # The job's workers have ended, and add no more rows.
            job_ids = job_id, job["job_id"], *job.get("earlier_job_ids", ())
            self._history.forget_jobs({each for each in job_ids if each})
            done(None)

        self._erase(job_id, forget)

    def _note(self, job: Job, lines: Iterable[str]) -> None:
        if (job_id := submitted_id(job.settings)) is not None:
            self._run(partial(self._append, job_id, self._session.name, list(lines)))
            self._grown.append(job_id)
            if len(self._grown) >= _NOTES_PER_COMPACTION:
                for each in set(self._grown):
                    self._run(partial(self._compact, each))
                self._grown.clear()
            if job not in self._noted_jobs:  # A detached actor may outlive the deletion.
                self._noted_jobs.add(job)
                self._erase_if_deleted({job_id})

    def _erase_if_deleted(self, job_ids: set[str]) -> None:
        def erase(deleted: list[str]) -> None:
            for job_id in deleted:
                self._erase(job_id)

        self._head.ask(messages.FindDeletedJobs(list(job_ids)), erase)

    def _erase(self, job_id: str, done: Callable[[], None] = lambda: None) -> None:
        owners = {
            each: submitted_id(each.pool.job.settings) for each in self._scheduler.local.workers
        }
        if any(worker.is_leaving and owner == job_id for worker, owner in owners.items()):
            self._loop.later(_EXIT_POLL_S, partial(self._erase, job_id, done))
            return
        self._noted_jobs -= {
            job for job in self._noted_jobs if submitted_id(job.settings) == job_id
        }
        self.unlock_files(job_id)
        in_use = {line: owner for worker, owner in owners.items() for line in _files_of(worker)}

        def retry() -> None:
            self._retried.remove(job_id)
            self._erase(job_id)

        def finish(has_leftovers: bool) -> None:
            if has_leftovers and job_id not in self._retried:
                self._retried.add(job_id)
                self._loop.later(_RETRY_S, retry)
            done()

        self._run(partial(self._remove_listed, job_id, in_use), finish)

    def _run(self, work: Callable[[], Any], then: Callable[[Any], None] = lambda _: None) -> None:
        def done(result: Any, error: Exception | None) -> None:
            if error is not None:
                self._reports.failure("list or remove a submitted job's files", error)
            then(result)

        self._log.after_writes(work, done)

    # The methods below run on the log's thread.

    def _path(self, job_id: str, session_name: str) -> str:
        return f"{self._folder}/{self._cluster_id}.{job_id}.{session_name}"

    def _append(self, job_id: str, session_name: str, lines: list[str]) -> None:
        private_folder(self._folder)
        with open(self._path(job_id, session_name), "a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def _compact(self, job_id: str) -> None:
        """Rewrite a manifest without repeats, and without the logs that no longer exist."""
        path = self._path(job_id, self._session.name)
        draft = f"{self._folder}/.{self._session.name}"
        with suppress(FileNotFoundError):  # The job may have been deleted.
            with open(path) as old, open(draft, "w") as new:
                for line in dict.fromkeys(old.read().split()):
                    stem = stem_of(line.removeprefix("logs/"))
                    if stem is None or self._retention.may_exist(stem):
                        new.write(f"{line}\n")
            os.replace(draft, path)

    def _append_packages(self, job_id: str, digests: Iterable[str]) -> None:
        from raylite._base.env_cache import package_keys

        keys = [_CACHE + key for each in digests for key in package_keys(job_id, each)]
        self._append(job_id, self._session.name, keys)

    def _manifests(self, job_pattern: str) -> list[tuple[str, str, str]]:
        """Return the path, job id and session of each manifest of this node or an ended one."""
        found = []
        for path in _matching(f"{self._cluster_id}.{job_pattern}.*", self._folder):
            _, job_id, name = os.path.basename(path).split(".", 2)
            if name == self._session.name or not Session(f"{self._root}/{name}").is_live():
                found.append((path, job_id, name))
        return found

    def _remove_listed(self, job_id: str, in_use: dict[str, str | None]) -> bool:
        """Remove the files in a job's manifests, and return whether any had to be left."""
        has_leftovers = False
        for path, _, name in self._manifests(job_id):
            owners = in_use if name == self._session.name else {}
            # Another node on this machine may have removed the manifest first.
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
        """Remove what a line names. Return False if the removal has to wait."""
        if line in owners:  # A file that another job's worker has is no longer this job's.
            return owners[line] != job_id
        if line.startswith((_CACHE, _SETUP_LOG)) and job_id in owners.values():
            return False  # A set-up for one of the job's workers may be about to make the file.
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
