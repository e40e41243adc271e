"""What a deployment's code can learn about its replica and its request."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from raylite.serve.exceptions import RayServeException

__all__ = ["ReplicaContext", "get_multiplexed_model_id", "get_replica_context"]


class DeploymentID(NamedTuple):
    name: str
    app_name: str

    def __str__(self) -> str:
        return f"{self.name!r} of the application {self.app_name!r}"


class ReplicaID(NamedTuple):
    unique_id: str
    deployment_id: DeploymentID


@dataclass
class ReplicaContext:
    replica_id: ReplicaID
    servable_object: Any = None  # The deployment's function, or its instance once that is made.

    @property
    def app_name(self) -> str:
        return self.replica_id.deployment_id.app_name

    @property
    def deployment(self) -> str:
        return self.replica_id.deployment_id.name

    @property
    def replica_tag(self) -> str:
        return self.replica_id.unique_id


class _Request:
    """A request that runs in this replica."""

    __slots__ = ("children", "id", "model_id", "on_end")

    def __init__(self, request_id: str, model_id: str) -> None:
        self.id = request_id
        self.model_id = model_id
        self.children: set[Any] = set()  # Its unfinished calls, which are cancelled with it.
        self.on_end: list[Callable[[], object]] | None = []  # None once it has ended.

    def end(self, is_cancelled: bool) -> None:
        if is_cancelled:
            for call in list(self.children):
                call.cancel()
        callbacks, self.on_end = self.on_end, None
        for callback in callbacks or ():
            callback()


_replica: ReplicaContext | None = None
_request: ContextVar[_Request | None] = ContextVar("raylite_serve_request", default=None)
_id_prefix = ""
_id_counter = itertools.count()


def _renew_id_prefix() -> None:
    global _id_prefix
    _id_prefix = os.urandom(8).hex()


_renew_id_prefix()
os.register_at_fork(after_in_child=_renew_id_prefix)


def _new_request_id() -> str:
    return f"{_id_prefix}-{next(_id_counter)}"


def get_replica_context() -> ReplicaContext:
    """Describe the replica that calls this."""
    if _replica is None:
        raise RayServeException(
            "get_replica_context() was called outside a replica. Call it from a deployment's code."
        )
    return _replica


def get_multiplexed_model_id() -> str:
    """Return the model that the present request asks for, or "" if it names none."""
    request = _request.get()
    return "" if request is None else request.model_id
