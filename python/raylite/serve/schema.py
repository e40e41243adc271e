"""What `serve.status()` returns, and the settings of a replica's logger."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from raylite._base.validators import ignored, show
from raylite.serve._checks import Rule, check

__all__ = [
    "ApplicationStatus",
    "ApplicationStatusOverview",
    "DeploymentStatus",
    "DeploymentStatusOverview",
    "LoggingConfig",
    "ProxyStatus",
    "ReplicaState",
    "ServeStatus",
]


class ApplicationStatus(str, Enum):
    NOT_STARTED = "NOT_STARTED"
    DEPLOYING = "DEPLOYING"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    RUNNING = "RUNNING"
    UNHEALTHY = "UNHEALTHY"
    DELETING = "DELETING"


class DeploymentStatus(str, Enum):
    UPDATING = "UPDATING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    UPSCALING = "UPSCALING"
    DOWNSCALING = "DOWNSCALING"


class ReplicaState(str, Enum):
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    STOPPING = "STOPPING"


class ProxyStatus(str, Enum):
    STARTING = "STARTING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    DRAINING = "DRAINING"


@dataclass
class DeploymentStatusOverview:
    status: DeploymentStatus
    replica_states: dict[ReplicaState, int]
    message: str


@dataclass
class ApplicationStatusOverview:
    status: ApplicationStatus
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatusOverview]
    route_prefix: str | None = None


@dataclass
class ServeStatus:
    proxies: dict[str, ProxyStatus] = field(default_factory=dict)  # By node id.
    applications: dict[str, ApplicationStatusOverview] = field(default_factory=dict)
    url: str | None = None  # Where the head listens.


@dataclass(kw_only=True)
class LoggingConfig:
    """`log_level` is that of the logger "ray.serve" in replicas."""

    log_level: int | str = "INFO"
    encoding: str = "TEXT"
    logs_dir: str | None = None
    enable_access_log: bool = False
    additional_log_standard_attrs: Any = None

    def __post_init__(self) -> None:
        check("logging_config", vars(self), _LOGGING_RULES)


def _level(name: str, value: Any) -> None:
    if not isinstance(value, int) and not isinstance(logging.getLevelName(value), int):
        raise ValueError(f"{name} must be a level such as 'INFO' or 'WARNING', not {show(value)}.")


_LOGGING_RULES: dict[str, Rule] = {
    "log_level": _level,
    "encoding": ignored("Serve logs text", "TEXT"),
    "logs_dir": ignored("a replica's log is its worker's"),
    "enable_access_log": ignored("Serve counts requests in /metrics, and logs only errors", False),
    "additional_log_standard_attrs": ignored("Serve logs text", []),
}
