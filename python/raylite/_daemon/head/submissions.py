"""The head's table of submitted jobs. Each that has not ended has a supervisor, a detached actor.

    PENDING ---> RUNNING ---> SUCCEEDED, FAILED or STOPPED, which can also follow PENDING

A record and its actor are stored in one batch, and whichever ends first ends the other. So no
job is left running in name only. Every handler may be asked again by the same node after a restart
of the head. The clock is read only for the times in a record.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raylite._core.serialization.decoder import decode_plain
from raylite._core.serialization.encoder import encode_plain
from raylite._protocol.jobs import REDACTED

if TYPE_CHECKING:
    from raylite._core.scheduler.records import Member
    from raylite._daemon.head.head import Head
    from raylite._daemon.head.journal import Journal

Row = dict[str, Any]

VERSION = 1
_TABLE = "submissions"
_STOP_MARGIN_S = 15.0  # What a supervisor gets, beyond the time that it gives its job.
_STOPPED = "The job was stopped on request."
_ERROR_TYPES = {
    "RuntimeEnvSetupError": "RUNTIME_ENV_SETUP_FAILURE",
    "ActorUnschedulableError": "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE",
}
_DIED = "JOB_SUPERVISOR_ACTOR_DIED"
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("submission_id", "entrypoint", "status", "message", "supervisor_job_id"), str),
    **dict.fromkeys(("error_type", "job_id", "node_id", "node_ip", "log_folder"), str | None),
    **dict.fromkeys(("end_time", "exit_code", "node_key", "pid"), int | None),
    **dict.fromkeys(("metadata", "runtime_env", "packages", "driver"), object),
    "actor": bytes,
    "start_time": int,
    "grace_s": float | int | None,
    "is_stopping": bool,
}
# What `ActorClass` would say of the supervisor's class. The pickle only names it.
_SUPERVISOR: Row = {
    "kind": "constructor",
    "function_name": "raylite.job_submission.JobSupervisor",
    "code_data": b"craylite\n_by_stable_name\n(VJobSupervisor\ntR.",
    "digest": b"JobSupervisor",
    "refs": [],
    "sys_path": [],
    "priority": None,
    "concurrency": 1,
    **dict.fromkeys(("result_count", "max_retries", "max_calls", "max_restarts"), 0),
    **dict.fromkeys(("may_be_captured", "retry_exceptions", "is_async"), False),
    **dict.fromkeys(("is_detached", "is_ordered"), True),
}


class Submissions:
    def __init__(self, head: Head, journal: Journal) -> None:
        self._head = head
        self._rows: dict[str, Row] = {}
        for key, row in journal.tables.get(_TABLE, {}).items():
            if row["version"] != VERSION:
                raise OSError(
                    f"The journal has the job {key.decode()} in format {row['version']}, and this "
                    f"raylite reads format {VERSION}. Start the head with the later raylite that "
                    "wrote it."
                )
            _check_stored(key.decode(), row)
            self._rows[key.decode()] = row
            if (redacted := _redacted(row["runtime_env"])) != row["runtime_env"]:
                row["runtime_env"] = redacted
                journal.set(_TABLE, key, row)
        self._open = {row["actor"]: row for row in self._rows.values() if row["end_time"] is None}
        self._stop_waiters: dict[str, Callable[[None], None]] = {}
        self._stopping_s = {
            row["submission_id"]: 0.0 for row in self._open.values() if row["is_stopping"]
        }

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "submit_job": self._submit,
            "submissions": lambda _: self.records(),
            "submission": self._find,
            "stop_submission": self._stop,
            "delete_submission": self._delete,
            "await_purge": lambda _: self._head.journal.after_purge,
            "deleted_jobs": self._deleted,
            "note_submission": self._note,
            "attach_submission": self._attach,
            "begin_submission": self._begin,
            "await_stop": self._await_stop,
            "end_submission": self._report_end,
        }

    def records(self) -> list[Row]:
        return sorted(map(dict, self._rows.values()), key=lambda row: row["start_time"])

    def tick(self, elapsed_s: float) -> None:
        for name in list(self._stopping_s):
            self._stopping_s[name] += elapsed_s
            if self._stopping_s[name] > self._rows[name]["grace_s"] + _STOP_MARGIN_S:
                text = f"{_STOPPED} Its supervisor did not answer, and was killed."
                self._end(self._rows[name], "STOPPED", text)

    def actor_died(self, object_id: bytes, death: bytes) -> None:
        if object_id in self._open:
            kind, fields = decode_plain(death)
            cause = fields["message"].split(" is dead: ", 1)[-1]
            cause = cause.replace(", and it has no restarts left (max_restarts=0)", "", 1)
            row = self._open[object_id]
            if row["status"] == "RUNNING":
                self._lose(row, f"The job lost its supervisor: {cause}", _DIED)
            else:
                error_type = _ERROR_TYPES.get(kind, "JOB_SUPERVISOR_ACTOR_START_FAILURE")
                self._lose(row, f"The job could not start: {cause}", error_type)

    def node_died(self, key: int, reason: str) -> None:
        for row in [each for each in self._open.values() if each["node_key"] == key]:
            text = f"The job's node {row['node_id'][:12]} ({row['node_ip']}) is dead: {reason}."
            self._lose(row, text, _DIED)

    # What clients ask.

    def _submit(self, _: Member, order: dict[str, Any]) -> bool:
        """Return False if another job has that id."""
        name, object_id = order["submission_id"], order["actor"]
        self._head.packages.release(order["packages"], order["uploader"])
        if name in self._rows:
            return bool(self._rows[name]["actor"] == object_id)
        kept = "submission_id", "entrypoint", "metadata", "runtime_env", "message", "actor"
        row = self._rows[name] = self._open[object_id] = {
            "version": VERSION,
            **{field: order[field] for field in (*kept, "packages", "supervisor_job_id")},
            **dict.fromkeys(("end_time", "error_type", "exit_code", "job_id", "driver")),
            **dict.fromkeys(("node_key", "node_id", "node_ip", "pid", "log_folder", "grace_s")),
            "status": "PENDING",
            "start_time": _now_ms(),
            "is_stopping": False,
        }
        self._write(row)
        job = {
            "job_id": row["supervisor_job_id"],
            "node": self._head.agent.me.key,
            "supervises": name,
            "namespace": object_id.hex(),
            "env_vars": order["env_vars"],
            "folder": order["folder"],
            "stall_timeout": None,
            "log_to_driver": False,
            "local_mode": False,
            "is_onlooker": True,
        }
        needs = {field: order[field] for field in ("resources", "constraint", "env_vars")}
        description = {**_SUPERVISOR, **needs, "name": f"JobSupervisor[{name}]"}
        recipe = {
            "arguments": encode_plain(()),
            "dependencies": [],
            "nested": [],
            "constraint": order["constraint"],
        }
        self._head.detached.create(object_id, description, job, recipe)
        self._head.packages.share(row["packages"], job["job_id"])
        return True

    def _find(self, _: Member, name: str) -> Row | None:
        by_driver = (row for row in self._rows.values() if row["job_id"] == name)
        row = self._rows.get(name) or next(by_driver, None)
        return row and dict(row)

    def _stop(self, _: Member, name: str) -> bool:
        """Return whether the job had yet to end."""
        row = self._rows.get(name)
        if row is None or row["end_time"] is not None:
            return False
        if row["status"] == "PENDING":
            self._end(row, "STOPPED", "The job was stopped on request, before it started.")
        elif not row["is_stopping"]:
            self._write(row, is_stopping=True, message="The job is being stopped.")
            self._stopping_s[name] = 0.0
            if name in self._stop_waiters:
                self._stop_waiters.pop(name)(None)
        return True

    def _delete(self, _: Member, name: str) -> bool:
        if name not in self._rows or self._rows[name]["end_time"] is None:
            return False
        row = self._rows.pop(name)
        self._head.journal.delete(_TABLE, name.encode())
        self._head.packages.sweep()
        self._head.journal.purge()
        self._head.announce("job_deleted", row)
        return True

    def _deleted(self, _: Member, supervisor_job_ids: list[str]) -> list[str]:
        kept = {row["supervisor_job_id"] for row in self._rows.values()}
        return [each for each in supervisor_job_ids if each not in kept]

    # What nodes and supervisors say.

    def _note(self, _: Member, name: str, text: str) -> None:
        if name in self._rows and self._rows[name]["status"] == "PENDING":
            self._write(self._rows[name], message=f"The job has not started yet. {text}")

    def _attach(self, node: Member, name: str, job_id: str, pid: int) -> None:
        if (row := self._rows.get(name)) is not None:
            if row["job_id"] not in (None, job_id):
                row["earlier_job_ids"] = [*row.get("earlier_job_ids", ()), row["job_id"]]
            self._write(row, job_id=job_id, driver=(node.facts["ip"], pid))
            # Its detached actors may need them after the supervisor has gone.
            self._head.packages.share(row["packages"], job_id)

    def _begin(
        self, node: Member, object_id: bytes, pid: int, log_folder: str, grace_s: float
    ) -> str | None:
        """Return the command. A supervisor that is not the job's first gets none."""
        row = self._open.get(object_id)
        if row is None or (row["node_key"], row["pid"]) not in ((None, None), (node.key, pid)):
            return None
        if row["status"] == "PENDING":
            row.update(node_key=node.key, node_id=node.facts["node_id"], node_ip=node.facts["ip"])
            row.update(pid=pid, log_folder=log_folder, grace_s=grace_s)
            self._write(row, status="RUNNING", message="The job is running.")
        return str(row["entrypoint"])

    def _await_stop(self, _: Member, object_id: bytes) -> Callable[..., None] | None:
        row = self._open.get(object_id)
        if row is None or row["is_stopping"]:
            return None
        return lambda reply: self._stop_waiters.__setitem__(row["submission_id"], reply)

    def _report_end(
        self,
        _: Member,
        object_id: bytes,
        status: str,
        message: str,
        error_type: str | None,
        exit_code: int | None,
    ) -> None:
        if object_id in self._open:
            self._end(self._open[object_id], status, message, error_type, exit_code)

    def _lose(self, row: Row, cause: str, error_type: str) -> None:
        if row["is_stopping"]:
            self._end(row, "STOPPED", f"{_STOPPED} {cause}")
        else:
            self._end(row, "FAILED", cause, error_type)

    def _end(
        self,
        row: Row,
        status: str,
        message: str,
        error_type: str | None = None,
        exit_code: int | None = None,
    ) -> None:
        del self._open[row["actor"]]
        self._stopping_s.pop(row["submission_id"], None)
        if (reply := self._stop_waiters.pop(row["submission_id"], None)) is not None:
            reply(None)
        row.update(error_type=error_type, exit_code=exit_code, end_time=_now_ms())
        self._write(row, status=status, message=message)
        self._head.end_supervisor(row["actor"], row["supervisor_job_id"])

    def _write(self, row: Row, **changes: Any) -> None:
        row.update(changes)
        self._head.journal.set(_TABLE, row["submission_id"].encode(), row)


def _redacted(runtime_env: Any) -> Any:
    """A stored record may have the values of its env_vars. The supervisor has its own copy."""
    match runtime_env:
        case {"env_vars": dict(variables), **rest}:
            return rest | {"env_vars": dict.fromkeys(variables, REDACTED)}
    return runtime_env


def _check_stored(name: str, row: Row) -> None:
    wrong = [
        key for key, kind in _FIELDS.items() if not (key in row and isinstance(row[key], kind))
    ]
    if not isinstance(row.get("earlier_job_ids", []), list):  # Only a job with several drivers.
        wrong.append("earlier_job_ids")
    if not wrong and row["submission_id"] != name:
        wrong = ["submission_id"]
    if (
        not wrong
        and row["end_time"] is None
        and (row["is_stopping"] or row["node_key"] is not None)
    ):
        wrong = [key for key in ("node_id", "grace_s") if row[key] is None]
    if wrong:
        raise OSError(
            f"The journal is damaged: the job {name!r} has no valid {wrong[0]}. Restore a backup, "
            f"or delete that entry from the table {_TABLE!r}."
        )


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
