"""The classes of refs and ids."""

from __future__ import annotations

from typing import Any

from raylite import DynamicObjectRefGenerator, ObjectRef, ObjectRefGenerator
from raylite.runtime_context import _Id

__all__ = [
    "ActorID",
    "DynamicObjectRefGenerator",
    "JobID",
    "NodeID",
    "ObjectID",
    "ObjectRef",
    "ObjectRefGenerator",
    "PlacementGroupID",
    "TaskID",
    "WorkerID",
]

ObjectID = ObjectRef


class _Kind(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """raylite has one class for all ids, and each instance knows its kind."""
        return isinstance(instance, _Id) and instance._kind == cls.__name__


class _TypedId(_Id, metaclass=_Kind):
    def __init__(self, id: bytes) -> None:
        if not isinstance(id, bytes):
            name = type(self).__name__
            raise TypeError(f"{name}() takes bytes, not {id!r:.80}. For text, use from_hex().")
        super().__init__(type(self).__name__, id.hex())

    @classmethod
    def from_hex(cls, hex_id: str) -> Any:
        return cls(bytes.fromhex(hex_id))

    @classmethod
    def nil(cls) -> Any:
        return cls(b"\xff" * 16)


class ActorID(_TypedId):
    pass


class JobID(_TypedId):
    pass


class NodeID(_TypedId):
    pass


class PlacementGroupID(_TypedId):
    pass


class TaskID(_TypedId):
    pass


class WorkerID(_TypedId):
    pass
