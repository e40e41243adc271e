"""The start and the end of an async actor's event loop."""

from __future__ import annotations

import asyncio
import inspect
import time
from contextlib import suppress
from typing import Any

_LAST_STEPS_S = 1.0


def construct_in_loop(
    loop: asyncio.AbstractEventLoop, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Make an async actor's instance while its event loop is running."""

    async def construct() -> Any:
        if not inspect.iscoroutinefunction(cls.__init__):
            return cls(*args, **kwargs)
        instance = cls.__new__(cls)
        await instance.__init__(*args, **kwargs)
        return instance

    asyncio.set_event_loop(loop)
    return loop.run_until_complete(construct())


def close_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Cancel the coroutines of an actor that has ended, and give them a moment to unwind."""
    for task in asyncio.all_tasks(loop):
        task.cancel()
    deadline = time.monotonic() + _LAST_STEPS_S
    while asyncio.all_tasks(loop) and time.monotonic() < deadline:
        with suppress(SystemExit):
            loop.call_later(0.001, loop.stop)
            loop.run_forever()
    loop.close()
