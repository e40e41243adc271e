"""The records that the controller keeps, and those that it exchanges with other processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raylite.serve.config import AutoscalingConfig, HTTPOptions
from raylite.serve.context import DeploymentID
from raylite.serve.schema import ReplicaState

NAMESPACE = "serve"
CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"
# The controller and the launchers run on the head, which is never drained.
ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
# A node is drained only if its actors may restart.
DETACHED: dict[str, Any] = {"namespace": NAMESPACE, "lifetime": "detached", "max_restarts": -1}
STREAM_LEAD = 16  # Items that a generator may be ahead of its reader.
UNLIMITED = 1 << 20  # For an actor's max_concurrency. Serve admits requests by itself.


@dataclass(frozen=True)
class Settings:
    """What the controller knows of a deployment. It never loads the deployment's code."""

    num_replicas: int = 1
    autoscaling_config: AutoscalingConfig | None = None
    max_ongoing_requests: int = 5
    max_queued_requests: int = -1
    user_config: str | None = None  # A pickle, in base 64.
    graceful_shutdown_timeout_s: float = 20
    health_check_period_s: float = 10
    health_check_timeout_s: float = 30
    max_constructor_retry_count: int = 3
    log_level: int | str = "INFO"
    resources: dict[str, float] = field(default_factory=dict)
    selects_nodes: bool = False  # It has a label selector or an accelerator type.
    children: tuple[str, ...] = ()  # The deployments that it was bound to.


@dataclass(frozen=True)
class Version:
    """An application as it was deployed once."""

    launcher: str  # The name of the actor that starts its replicas. No other version has it.
    code: str  # Versions with the same code differ only in settings, and share their replicas.
    ingress: str
    route_prefix: str | None
    deployments: dict[str, Settings]
    deployed_at: float
    is_declared: bool = False  # It came from a config file, and goes if the next one lacks it.


class Trouble(NamedTuple):
    """Why a deployment lost a replica. It is forgotten when another has started."""

    message: str
    failed_starts: int
    at: float


@dataclass
class Replica:
    id: str
    deployment: str
    code: str
    launcher: str
    settings: Settings
    state: ReplicaState = ReplicaState.STARTING
    is_on_trial: bool = False  # Its code is a candidate's.
    node_id: str | None = None  # None until its process has reported.
    changed_at: float = 0.0  # When it came into its state.
    heard_at: float = 0.0
    user_config: str | None = None  # The one that it has applied.
    rejected_config: tuple[str | None, str] | None = None  # With the traceback of `reconfigure`.
    problem: str = ""  # Why it fails its health check.
    models: frozenset[str] = frozenset()
    awaits_socket: bool = False  # It is to accept connections, and does not yet.


@dataclass
class App:
    name: str
    current: Version | None = None  # The last version that has started.
    candidate: Version | None = None  # A version that has yet to show that it can.
    failed: Version | None = None  # The last candidate, if it could not.
    failure: tuple[str, str] = ("", "")  # The deployment that failed, and why.
    is_settled: bool = False  # The last version has had all its replicas, and no others.
    is_deleting: bool = False
    replicas: dict[str, Replica] = field(default_factory=dict)
    autoscaled: dict[str, int] = field(default_factory=dict)
    troubles: dict[tuple[str, str], Trouble] = field(default_factory=dict)  # By code and name.
    proposed_at: float = 0.0  # When the candidate came.
    evicted_at: float | None = None  # When a replica was last stopped to make the candidate room.
    freed_at: float = 0.0  # When a replica last ended.

    @property
    def goal(self) -> Version | None:
        return self.candidate or self.current

    @property
    def served(self) -> Version | None:
        return self.current or self.candidate

    @property
    def is_trying_code(self) -> bool:
        """Whether there is a candidate that needs replicas of its own."""
        candidate, current = self.candidate, self.current
        return candidate is not None and (current is None or current.code != candidate.code)

    def wanted(self, version: Version, name: str) -> int:
        settings = version.deployments[name]
        if (config := settings.autoscaling_config) is None:
            return settings.num_replicas
        count = self.autoscaled.get(name, config.initial_replicas or 0)
        return min(max(count, config.min_replicas), config.max_replicas)

    def of(self, name: str, *states: ReplicaState) -> list[Replica]:
        return [r for r in self.replicas.values() if r.deployment == name and r.state in states]


class Target(NamedTuple):
    """A running replica, as routers see it."""

    id: str
    actor: Any
    node_id: str | None
    code: str
    max_ongoing_requests: int
    models: frozenset[str]
    is_public: bool  # Otherwise it is a candidate's, and only that version's handles call it.


class Row(NamedTuple):
    targets: list[Target]
    codes: set[str]  # The versions of the deployment that have replicas, or will.
    max_queued_requests: int
    error: str  # Why no replica can start.


class Table(NamedTuple):
    """All that routers, replicas and proxies need. It is pushed to them when it changes."""

    number: tuple[int, int]  # The controller's incarnation, and its count of changes.
    rows: dict[DeploymentID, Row]
    routes: list[tuple[str, DeploymentID]]  # The longest prefix comes first.
    members: dict[str, Settings | None]  # The replicas and proxies that are not to stop.
    draining_nodes: set[str]
    report_s: float
    http: HTTPOptions | None = None


EMPTY_TABLE = Table((0, 0), {}, [], {}, set(), 1.0)


class Report(NamedTuple):
    """What a process tells the controller, about once a second."""

    sender: str
    serial: int
    table_number: tuple[int, int]
    loads: dict[DeploymentID, float]  # Requests that run or wait in this process.
    facts: dict[str, Any]  # A replica's or a proxy's own state.
