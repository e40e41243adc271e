"""How a daemon has a client dump its stacks, and the form in which stacks are reported."""

import signal
from typing import Any

DUMP_SIGNAL = signal.SIGRTMIN + 6
DUMP_FILE = "raylite-stacks"


def describe_thread(
    ident: int | None, name: str | None, is_main: bool, frames: list[dict[str, Any]]
) -> dict[str, Any]:
    """`frames` has the innermost first. A coroutine has no `ident`."""
    return {"thread_id": ident, "name": name, "is_main": is_main, "frames": frames[::-1]}
