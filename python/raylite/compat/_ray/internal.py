"""`free`, which older programs call."""

from __future__ import annotations

from typing import Any

from raylite import ObjectRef
from raylite._base.validators import warn_ignored

__all__ = ["free"]


def free(object_refs: ObjectRef[Any] | list[ObjectRef[Any]], local_only: bool = False) -> None:
    """Say that these objects are no longer needed. Each is freed when its last ref goes."""
    refs = object_refs if isinstance(object_refs, list) else [object_refs]
    for ref in refs:
        if not isinstance(ref, ObjectRef):
            raise TypeError(f"free() takes an ObjectRef or a list of them, not {ref!r:.80}.")
    warn_ignored("free()", "an object is freed when its last ref goes, so delete the refs")
