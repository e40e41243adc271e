"""Which futures a task certainly waits for, so that the daemon may call a cycle a deadlock.

A wait is certain if the call itself makes it, with no timeout. asyncio has no public way to tell,
so this reads its private fields. Whatever is not recognised counts as a wait that may end.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylite._client.futures import RefFuture
    from raylite._core.client.client import Running


def waited_for(task: Running, futures: Collection[RefFuture]) -> list[RefFuture]:
    """Return some of the task's futures, of which one must end before the task can go on."""
    own = [future for future in futures if future.waiting_thread == task.thread]
    if blocking := [future for future in own if future.wrapper is None]:
        return blocking
    wrapped = {future.wrapper: future for future in own if future.wrapper is not None}
    if not wrapped:
        return []
    loop = next(iter(wrapped)).get_loop()
    if _may_time_out(loop):
        return []
    found: list[RefFuture] = []
    pending: list[Any] = [task.asyncio_task or _main_task(loop)]
    seen = set()
    while pending:
        if (awaited := pending.pop()) is None or awaited in seen:
            return []
        seen.add(awaited)
        if awaited in wrapped:
            found.append(wrapped[awaited])
        elif hasattr(awaited, "_children"):  # It comes from gather().
            pending += [child for child in awaited._children if not child.done()]
        else:
            pending.append(getattr(awaited, "_fut_waiter", None))
    return found


def _may_time_out(loop: Any) -> bool:
    """Whether the loop has a timer that is not for `asyncio.sleep`."""
    return not hasattr(loop, "_scheduled") or any(
        not timer.cancelled() and _name(timer._callback) != "_set_result_unless_cancelled"
        for timer in list(loop._scheduled)
    )


def _main_task(loop: Any) -> Any:
    """Return the asyncio task that `asyncio.run` waits for, or None."""
    from asyncio import all_tasks

    for task in all_tasks(loop):
        if any(
            _name(callback) == "_run_until_complete_cb" for callback, _ in task._callbacks or ()
        ):
            return task
    return None


def _name(callback: object) -> str | None:
    return getattr(callback, "__name__", None)
