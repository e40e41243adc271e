"""`profile`, which adds a span to the timeline."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from raylite import exceptions
from raylite._base.validators import require
from raylite._client.runtime import connected_runtime
from raylite._protocol import requests

_NAME_CHARACTERS = 200
_EXTRA_ITEMS = 16


@contextmanager
def profile(name: str, extra_data: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Mark a span on the timeline: `with profile("load"):`, or as a function's decorator.

    It works in drivers, tasks and actors, and does nothing before `init`. The values of
    `extra_data` are shown as text.
    """
    require("A span's name", name, (str,), "a string")
    require("extra_data", extra_data or {}, (Mapping,), "a dict")
    started_ns = time.monotonic_ns()
    try:
        yield
    finally:
        ended_ns, runtime = time.monotonic_ns(), connected_runtime()
        if runtime is not None:
            items = list((extra_data or {}).items())[:_EXTRA_ITEMS]
            extra = {_clip(key): _clip(value) for key, value in items}
            task = runtime.client.current_task()
            span = _clip(name), None if task is None else task.binary(), started_ns, ended_ns, extra
            with suppress(exceptions.RayError):  # The program's next call will raise too.
                runtime.client.tell(requests.RecordSpan(*span))


def _clip(value: Any) -> str:
    return str(value)[:_NAME_CHARACTERS].encode(errors="backslashreplace").decode()
