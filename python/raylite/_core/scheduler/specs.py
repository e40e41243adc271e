"""The records that the scheduler itself reads. `raylite._protocol.specs` has the others.

They are TypedDicts, so a stored record names its fields, and a later version can add one. A key
that version 1 of the journal may lack is optional. The annotations are evaluated at import, since
they are the schemas that arriving messages are checked against.
"""

from typing import Annotated, Literal, TypedDict

ObjectId = Annotated[bytes, 16]  # Tasks, actors and definitions have the ids of objects too.
NodeKey = Annotated[int, range(1 << 32)]  # A node's random short name. 0 stands for no node.
Port = Annotated[int, range(1 << 16)]
Count = Annotated[int, range(1 << 63)]
Limit = Annotated[int, range(-1, 1 << 63)]  # -1 stands for no limit.
Int32 = Annotated[int, range(-(1 << 31), 1 << 31)]
Uint32 = Annotated[int, range(1 << 32)]

Amounts = dict[str, float]  # By resource.
Role = Literal[
    "head", "node", "driver"
]  # A "driver" node serves one program, and has no resources.

# Where work may run. A selector's terms must all hold. Each is a label's key, whether the term is
# negated, and the label's values, or None if the label need only exist. Terms and values are
# sorted, so that equal constraints share a queue.
Term = tuple[str, bool, tuple[str, ...] | None]
Selector = tuple[Term, ...]
Placement = tuple[bytes, int, bool]  # Group id, bundle index or -1, captures children.
# Labels; "spread"; or, for an actor in any bundle of a group, how many kinds of resources it leaves
# unused in the bundle that it fits best.
Preference = Selector | str | int | None
Constraint = tuple[Placement | None, Selector, Preference]


class _NodeFacts(TypedDict):
    node_id: str
    role: Role
    name: str
    hostname: str
    ip: str
    port: Port  # 0 if the node accepts no connections.
    labels: dict[str, str]
    resources: Amounts
    started_at: float


class NodeFacts(_NodeFacts, total=False):
    is_onlooker: bool  # The node serves a program that only reads the cluster's state.


class ParentSubmission(TypedDict):
    """The submitted job whose command has started a driver."""

    id: str
    job_id: str  # Of its supervisor.
    folder: str


class LoggingSettings(TypedDict, total=False):
    """How a job's workers set up the logging module."""

    level: Count
    format: str
    # Of a LoggingConfig.
    is_json: bool
    attributes: list[str]


class _JobOptions(TypedDict):
    namespace: str
    env_vars: dict[str, str]
    folder: str
    log_to_driver: bool
    stall_timeout: float | None
    is_onlooker: bool  # The driver only reads the cluster's state, and so blocks no drain.


class JobOptions(_JobOptions, total=False):
    """What a driver chooses for its job."""

    local_mode: bool
    ignores_unhandled_errors: bool
    post_mortem: bool
    submission: ParentSubmission
    logging: LoggingSettings


class _JobSettings(JobOptions):
    job_id: str
    node: NodeKey  # Of the driver.


class JobSettings(_JobSettings, total=False):
    """What nodes and workers know of a job."""

    supervises: str  # The id of the submitted job, if this is the job of its supervisor.
    has_ended: bool


class DescriptionFields(TypedDict, total=False):
    """A function, an actor's constructor or a method, with its options.

    Which keys it must have depends on its kind, as `_KEYS_BY_KIND` says.
    """

    kind: Literal["function", "constructor", "method"]
    name: str
    result_count: Uint32
    max_retries: Limit
    retry_exceptions: bool | bytes  # Or the pickled classes.
    # Of a function or a constructor.
    code: ObjectId  # The object that holds the pickled function or class.
    code_data: bytes  # The pickle itself instead, for a detached actor.
    refs: list[ObjectId]
    digest: bytes
    function_name: str
    resources: Amounts
    constraint: Constraint | None
    may_be_captured: bool  # By the placement group of the task that submits it.
    priority: Int32 | None
    env_vars: dict[str, str]
    sys_path: list[str]
    uses_numpy: bool
    imports: list[str]  # The installed modules that unpickling the code is predicted to import.
    stands_for_ray: bool
    max_calls: Count
    timeout: float | None
    # Of a generator.
    yields: Literal["streaming", "dynamic", "results"]
    backpressure: Count
    # Of a constructor.
    max_restarts: Limit
    is_detached: bool
    is_async: bool
    is_ordered: bool
    lends_cpus: bool
    lends_idle_cpus: bool
    reports_stall: bool
    concurrency: Count
    groups: dict[str, int]
    # Of a method.
    method: str
    group: str


_KEYS = {"kind", "name", "result_count", "max_retries", "retry_exceptions"}
_CODE_KEYS = {"refs", "digest", "function_name", "env_vars", "sys_path", "max_calls"}
_CODE_KEYS |= {"resources", "constraint", "may_be_captured"}
_ACTOR_KEYS = {"max_restarts", "is_detached", "is_async", "is_ordered", "concurrency"}
_KEYS_BY_KIND = {
    "function": _KEYS | _CODE_KEYS,
    "constructor": _KEYS | _CODE_KEYS | _ACTOR_KEYS,
    "method": _KEYS | {"method"},
}


def _keys_of_its_kind(description: DescriptionFields) -> str | None:
    missing = _KEYS_BY_KIND.get(description.get("kind", ""), _KEYS).difference(description)
    return f".{min(missing)} is missing" if missing else None


Description = Annotated[DescriptionFields, _keys_of_its_kind]
