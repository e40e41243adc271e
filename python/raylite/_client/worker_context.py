"""What the code that a worker runs can know of that worker. `raylite._worker` implements it."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from raylite._core.client.execution import Call, LoadedCallee

# Set by the code that sends a generator's items, in the context in which the generator runs.
is_stream_dropped = ContextVar("raylite_stream_dropped", default=False)


class ActorIdentity(NamedTuple):
    actor_id: bytes
    name: tuple[str, str] | None  # With its namespace first.
    interface: bytes
    restart_count: int


class WorkerContext(Protocol):
    env_vars: dict[str, str]
    gpu_slots: tuple[int, ...]  # The scheduler's numbers for its GPUs.
    gpu_ids: list[Any]
    group: tuple[bytes, int, bool] | None  # Its id, the bundle, and whether it captures children.
    actor: ActorIdentity | None

    @property
    def constructor(self) -> LoadedCallee | None: ...

    def current_call(self) -> Call | None: ...

    def exit_actor(self, reason: str) -> None: ...
