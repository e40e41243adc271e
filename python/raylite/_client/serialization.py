"""Pickling outside the hot path. The pickler is slow to load, so it is imported at first use."""

from __future__ import annotations

from typing import Any

from raylite._core.client.refs import ObjectRef


def dumps(value: Any, refs: list[ObjectRef[Any]] | None = None) -> bytes:
    from raylite._core.serialization import pickling

    return pickling.dumps(value, [] if refs is None else refs)


def unpicklable(
    value: Any, label: str, error: BaseException, name: str | None = None
) -> BaseException:
    from raylite._client.unpicklable import explain_unpicklable

    if isinstance(error, MemoryError):
        return error
    return explain_unpicklable(value, label, error, dumps, name)
