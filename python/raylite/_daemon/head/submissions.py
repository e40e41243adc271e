"""The head's table of submitted jobs. Each unfinished job has a supervisor, a detached actor.

    PENDING ---> RUNNING ---> SUCCEEDED, FAILED or STOPPED, which can also follow PENDING

A record and its actor are stored in one batch, and whichever ends first ends the other. So no
job is left running in name only. Every handler may be asked again by the same node after a restart
of the head. The clock is read only for the times in a record.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Protocol

from raylite._core.scheduler.records import Member
from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.messages import Dispatcher
from raylite._daemon.head.index import Index
from raylite._daemon.head.journal import Journal
from raylite._daemon.head.packages import Packages
from raylite._daemon.head.roster import Roster
from raylite._protocol import messages, requests
from raylite._protocol.jobs import REDACTED
from raylite._protocol.requests import Later
from raylite._protocol.specs import (
    ConstructorCall,
    Description,
    JobOrder,
    JobSettings,
    JobStatus,
    SubmissionRow,
)

VERSION = 1
_TABLE = "submissions"
# How long a supervisor has to stop, beyond the grace period that it gives its job.
_STOP_MARGIN_S = 15.0
_STOPPED = "The job was stopped on request."
_ERROR_TYPES = {
    "RuntimeEnvSetupError": "RUNTIME_ENV_SETUP_FAILURE",
    "ActorUnschedulableError": "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE",
}
_DIED = "JOB_SUPERVISOR_ACTOR_DIED"


class Supervisors(Protocol):
    def start_supervisor(
        self, actor_id: bytes, description: Description, job: JobSettings, call: ConstructorCall
    ) -> None: ...
    def end_supervisor(self, actor_id: bytes, job_id: str) -> None: ...


class Submissions:
    def __init__(
        self,
        journal: Journal,
        roster: Roster,
        packages: Packages,
        supervisors: Supervisors,
        head_key: int,
    ) -> None:
        self._journal = journal
        self._roster = roster
        self._packages = packages
        self._supervisors = supervisors
        self._head_key = head_key
        for key, row in journal.tables.get(_TABLE, {}).items():
            if row["version"] != VERSION:
                raise OSError(
                    f"The journal has the job {key.decode()} in format {row['version']}, and this "
                    f"raylite reads format {VERSION}. Start the head with the later raylite that "
                    "wrote it."
                )
        self._rows: dict[str, SubmissionRow] = {}
        self._by_driver: Index[str | None, str] = Index()
        self._by_supervisor: Index[str, str] = Index()
        for key, row in journal.rows(_TABLE, SubmissionRow).items():
            _check_consistent(key.decode(), row)
            self._add(row)
            if (redacted := _redacted(row["runtime_env"])) != row["runtime_env"]:
                row["runtime_env"] = redacted
                journal.set(_TABLE, key, row)
        self._open = {row["actor"]: row for row in self._rows.values() if row["end_time"] is None}
        self._stop_waiters: dict[str, Callable[[None], None]] = {}
        self._stopping_s = {
            row["submission_id"]: 0.0 for row in self._open.values() if row["is_stopping"]
        }

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(requests.SubmitJob, self._submit)
        dispatcher.on(requests.ListSubmissions, lambda _: self.records())
        dispatcher.on(requests.GetSubmission, self._find)
        dispatcher.on(requests.StopSubmission, self._stop)
        dispatcher.on(requests.DeleteSubmission, self._delete)
        dispatcher.on(requests.AwaitPurge, lambda _: self._journal.after_purge)
        dispatcher.on(messages.FindDeletedJobs, self._deleted)
        dispatcher.on(messages.NoteSubmission, self._note)
        dispatcher.on(messages.AttachSubmission, self._attach)
        dispatcher.on(requests.BeginSubmission, self._begin)
        dispatcher.on(requests.AwaitStop, self._await_stop)
        dispatcher.on(requests.EndSubmission, self._report_end)

    def records(self) -> list[SubmissionRow]:
        return sorted(
            (row.copy() for row in self._rows.values()), key=lambda row: row["start_time"]
        )

    def tick(self, elapsed_s: float) -> None:
        for name in list(self._stopping_s):
            self._stopping_s[name] += elapsed_s
            if self._stopping_s[name] > (self._rows[name]["grace_s"] or 0) + _STOP_MARGIN_S:
                text = f"{_STOPPED} Its supervisor did not answer, and was killed."
                self._end(self._rows[name], "STOPPED", text)

    def actor_died(self, actor_id: bytes, death: bytes) -> None:
        if actor_id in self._open:
            kind, fields = decode_plain(death)
            cause = fields.get("reason", fields["message"])
            row = self._open[actor_id]
            if row["status"] == "RUNNING":
                self._lose(row, f"The job lost its supervisor: {cause}", _DIED)
            else:
                error_type = _ERROR_TYPES.get(kind, "JOB_SUPERVISOR_ACTOR_START_FAILURE")
                self._lose(row, f"The job could not start: {cause}", error_type)

    def node_died(self, key: int, reason: str) -> None:
        for row in [each for each in self._open.values() if each["node_key"] == key]:
            text = f"The job's node {row['node_id']!s:.12} ({row['node_ip']}) is dead: {reason}."
            self._lose(row, text, _DIED)

    # What clients ask.

    def _submit(self, _: Member, order: JobOrder) -> bool:
        """Return False if another job has that id."""
        name, actor_id = order["submission_id"], order["actor"]
        self._packages.release(order["packages"], order["uploader"])
        if name in self._rows:
            return self._rows[name]["actor"] == actor_id
        row = self._open[actor_id] = _new_row(order)
        self._add(row)
        self._write(row)
        job: JobSettings = {
            "job_id": row["supervisor_job_id"],
            "node": self._head_key,
            "supervises": name,
            "namespace": actor_id.hex(),
            "env_vars": order["env_vars"],
            "folder": order["folder"],
            "stall_timeout": None,
            "log_to_driver": False,
            "is_onlooker": True,
        }
        call: ConstructorCall = {
            "arguments": encode_plain(()),
            "dependencies": [],
            "nested": [],
            "constraint": order["constraint"],
        }
        self._supervisors.start_supervisor(actor_id, _describe_supervisor(order), job, call)
        self._packages.share(row["packages"], job["job_id"])
        return True

    def _find(self, _: Member, name: str) -> SubmissionRow | None:
        by_driver = (self._rows[each] for each in self._by_driver.find(name))
        row = self._rows.get(name) or next(by_driver, None)
        return None if row is None else row.copy()

    def _stop(self, _: Member, name: str) -> bool:
        """Return whether the job had yet to end."""
        row = self._rows.get(name)
        if row is None or row["end_time"] is not None:
            return False
        if row["status"] == "PENDING":
            self._end(row, "STOPPED", "The job was stopped on request, before it started.")
        elif not row["is_stopping"]:
            row.update({"is_stopping": True, "message": "The job is being stopped."})
            self._write(row)
            self._stopping_s[name] = 0.0
            if name in self._stop_waiters:
                self._stop_waiters.pop(name)(None)
        return True

    def _delete(self, _: Member, name: str) -> bool:
        if name not in self._rows or self._rows[name]["end_time"] is None:
            return False
        row = self._rows.pop(name)
        self._by_driver.discard(row["job_id"], name)
        self._by_supervisor.discard(row["supervisor_job_id"], name)
        self._journal.delete(_TABLE, name.encode())
        self._packages.sweep()
        self._journal.purge()
        self._roster.announce(messages.JobDeleted(row))
        return True

    def _deleted(self, _: Member, job_ids: list[str]) -> list[str]:
        return [each for each in job_ids if each not in self._by_supervisor]

    # What nodes and supervisors say.

    def _note(self, _: Member, name: str, text: str) -> None:
        if name in self._rows and self._rows[name]["status"] == "PENDING":
            self._rows[name]["message"] = f"The job has not started yet. {text}"
            self._write(self._rows[name])

    def _attach(self, node: Member, name: str, job_id: str, pid: int) -> None:
        if (row := self._rows.get(name)) is not None:
            if row["job_id"] is not None and row["job_id"] != job_id:
                row["earlier_job_ids"] = [*row.get("earlier_job_ids", ()), row["job_id"]]
            self._by_driver.discard(row["job_id"], name)
            self._by_driver.add(job_id, name)
            row["job_id"], row["driver"] = job_id, (node.facts["ip"], pid)
            self._write(row)
            # The driver's detached actors may need the packages after the supervisor has gone.
            self._packages.share(row["packages"], job_id)

    def _begin(
        self, node: Member, actor_id: bytes, pid: int, log_folder: str, grace_s: float
    ) -> str | None:
        """Return the command. A supervisor that is not the job's first gets none."""
        row = self._open.get(actor_id)
        if row is None or (row["node_key"], row["pid"]) not in ((None, None), (node.key, pid)):
            return None
        if row["status"] == "PENDING":
            row["node_key"], row["node_id"] = node.key, node.facts["node_id"]
            row["node_ip"], row["pid"] = node.facts["ip"], pid
            row["log_folder"], row["grace_s"] = log_folder, grace_s
            row["status"], row["message"] = "RUNNING", "The job is running."
            self._write(row)
        return row["entrypoint"]

    def _await_stop(self, _: Member, actor_id: bytes) -> Later[None] | None:
        row = self._open.get(actor_id)
        if row is None or row["is_stopping"]:
            return None
        return lambda reply: self._stop_waiters.__setitem__(row["submission_id"], reply)

    def _report_end(
        self,
        _: Member,
        actor_id: bytes,
        status: JobStatus,
        message: str,
        error_type: str | None,
        exit_code: int | None,
    ) -> None:
        if actor_id in self._open:
            self._end(self._open[actor_id], status, message, error_type, exit_code)

    def _lose(self, row: SubmissionRow, cause: str, error_type: str) -> None:
        if row["is_stopping"]:
            self._end(row, "STOPPED", f"{_STOPPED} {cause}")
        else:
            self._end(row, "FAILED", cause, error_type)

    def _end(
        self,
        row: SubmissionRow,
        status: JobStatus,
        message: str,
        error_type: str | None = None,
        exit_code: int | None = None,
    ) -> None:
        del self._open[row["actor"]]
        self._stopping_s.pop(row["submission_id"], None)
        if (reply := self._stop_waiters.pop(row["submission_id"], None)) is not None:
            reply(None)
        row["status"], row["message"], row["end_time"] = status, message, _now_ms()
        row["error_type"], row["exit_code"] = error_type, exit_code
        self._write(row)
        self._supervisors.end_supervisor(row["actor"], row["supervisor_job_id"])

    def _add(self, row: SubmissionRow) -> None:
        name = row["submission_id"]
        self._rows[name] = row
        self._by_driver.add(row["job_id"], name)
        self._by_supervisor.add(row["supervisor_job_id"], name)

    def _write(self, row: SubmissionRow) -> None:
        self._journal.set(_TABLE, row["submission_id"].encode(), row)


def _redacted(runtime_env: Any) -> Any:
    """Hide the values of env_vars, which an older record has. The supervisor has its own copy."""
    match runtime_env:
        case {"env_vars": dict(variables), **rest}:
            return rest | {"env_vars": dict.fromkeys(variables, REDACTED)}
    return runtime_env


def _new_row(order: JobOrder) -> SubmissionRow:
    return {
        "version": VERSION,
        "submission_id": order["submission_id"],
        "entrypoint": order["entrypoint"],
        "metadata": order["metadata"],
        "runtime_env": order["runtime_env"],
        "status": "PENDING",
        "message": order["message"],
        "error_type": None,
        "exit_code": None,
        "start_time": _now_ms(),
        "end_time": None,
        "is_stopping": False,
        "packages": order["packages"],
        "actor": order["actor"],
        "supervisor_job_id": order["supervisor_job_id"],
        "node_key": None,
        "node_id": None,
        "node_ip": None,
        "pid": None,
        "log_folder": None,
        "grace_s": None,
        "job_id": None,
        "driver": None,
    }


def _describe_supervisor(order: JobOrder) -> Description:
    """Return what `ActorClass` would say of the supervisor's class. The pickle only names it."""
    return {
        "kind": "constructor",
        "name": f"JobSupervisor[{order['submission_id']}]",
        "function_name": "raylite.job_submission.JobSupervisor",
        "code_data": b"craylite\n_by_stable_name\n(VJobSupervisor\ntR.",
        "digest": b"JobSupervisor",
        "refs": [],
        "resources": order["resources"],
        "constraint": order["constraint"],
        "may_be_captured": False,
        "env_vars": order["env_vars"],
        "sys_path": [],
        "result_count": 0,
        "max_retries": 0,
        "retry_exceptions": False,
        "max_calls": 0,
        "max_restarts": 0,
        "concurrency": 1,
        "is_async": False,
        "is_detached": True,
        "is_ordered": True,
    }


def _check_consistent(name: str, row: SubmissionRow) -> None:
    has_begun = row["end_time"] is None and (row["is_stopping"] or row["node_key"] is not None)
    if row["submission_id"] != name or (has_begun and None in (row["node_id"], row["grace_s"])):
        raise OSError(
            f"The journal is damaged: the job {name!r} has another id, or runs on no node. Restore "
            f"a backup, or delete that entry from the table {_TABLE!r}."
        )


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
