"""What is known of a job, in Ray's classes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any

_Dict = dict[str, Any]  # In a class that has a method of this name, `dict` is that.


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class JobStatus(_Word):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"

    def is_terminal(self) -> bool:
        """Return whether a job with this status has ended."""
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)


class JobType(_Word):
    SUBMISSION = "SUBMISSION"
    DRIVER = "DRIVER"  # A program that attached by itself.


class JobErrorType(_Word):
    RUNTIME_ENV_SETUP_FAILURE = "RUNTIME_ENV_SETUP_FAILURE"
    JOB_SUPERVISOR_ACTOR_START_TIMEOUT = "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"
    JOB_SUPERVISOR_ACTOR_START_FAILURE = "JOB_SUPERVISOR_ACTOR_START_FAILURE"
    JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE = "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE"
    JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE = "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE"
    JOB_SUPERVISOR_ACTOR_DIED = "JOB_SUPERVISOR_ACTOR_DIED"
    JOB_ENTRYPOINT_COMMAND_START_ERROR = "JOB_ENTRYPOINT_COMMAND_START_ERROR"
    JOB_ENTRYPOINT_COMMAND_ERROR = "JOB_ENTRYPOINT_COMMAND_ERROR"


@dataclass
class _Model:
    """Ray's are pydantic's models, and programs call these methods of those."""

    def model_dump(self) -> _Dict:
        return asdict(self)

    def model_dump_json(self) -> str:
        return json.dumps(asdict(self))

    dict = model_dump
    json = model_dump_json


@dataclass
class DriverInfo(_Model):
    id: str
    node_ip_address: str
    pid: str


@dataclass(kw_only=True)
class JobDetails(_Model):
    """A job. Times are in milliseconds, and `job_id` is that of its latest call of `init`."""

    type: JobType
    job_id: str | None = None
    submission_id: str | None = None
    driver_info: DriverInfo | None = None
    status: JobStatus
    entrypoint: str
    message: str | None = None
    error_type: str | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: _Dict | None = None
    runtime_env: _Dict | None = None
    driver_agent_http_address: str | None = None  # Always None.
    driver_node_id: str | None = None
    driver_exit_code: int | None = None  # Negative for a signal.


@dataclass
class JobInfo:
    """Ray's form for storing a job. No method of the client returns it."""

    status: JobStatus
    entrypoint: str
    message: str | None = None
    error_type: JobErrorType | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: dict[str, str] | None = None
    runtime_env: dict[str, Any] | None = None
    entrypoint_num_cpus: float | None = None
    entrypoint_num_gpus: float | None = None
    entrypoint_memory: int | None = None
    entrypoint_resources: dict[str, float] | None = None
    driver_agent_http_address: str | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None

    def __post_init__(self) -> None:
        self.status = JobStatus(self.status)
        self.error_type = JobErrorType(self.error_type) if self.error_type else None

    def to_json(self) -> dict[str, Any]:
        """Return the fields as plain values, with `runtime_env` as text in `runtime_env_json`."""
        fields: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        if (runtime_env := fields.pop("runtime_env")) is not None:
            fields["runtime_env_json"] = json.dumps(runtime_env)
        return fields

    @classmethod
    def from_json(cls, json_dict: dict[str, Any]) -> JobInfo:
        fields = dict(json_dict)
        if (text := fields.pop("runtime_env_json", None)) is not None:
            fields["runtime_env"] = json.loads(text)
        return cls(**fields)


def details_of(record: Mapping[str, Any]) -> JobDetails:
    same = "job_id", "submission_id", "entrypoint", "message", "error_type", "metadata"
    driver = record["driver"]
    return JobDetails(
        **{name: record[name] for name in (*same, "runtime_env", "start_time", "end_time")},
        type=JobType.SUBMISSION,
        status=JobStatus(record["status"]),
        driver_info=driver and DriverInfo(record["job_id"], driver[0], str(driver[1])),
        driver_node_id=record["node_id"],
        driver_exit_code=record["exit_code"],
    )


def details_of_driver(row: dict[str, Any]) -> JobDetails:
    same = "job_id", "entrypoint", "message", "start_time", "end_time"
    return JobDetails(
        **{name: row[name] for name in same},
        type=JobType.DRIVER,
        status=JobStatus(row["status"]),
        driver_info=DriverInfo(row["job_id"], row["node_ip"], str(row["pid"])),
        driver_node_id=row["node_id"],
    )
