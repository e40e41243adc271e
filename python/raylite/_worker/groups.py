"""Actors with concurrency groups. Each group has threads, or an event loop, of its own.

The daemon sends a call only when its group has room for it.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, NoReturn

from raylite._worker.concurrency import ArgumentReader, run_coroutine, running_call

if TYPE_CHECKING:
    import asyncio
    from queue import SimpleQueue

    from raylite._core.client.execution import Call
    from raylite._worker.worker import Worker


def serve(worker: Worker, limits: dict[str, int]) -> NoReturn:
    """`limits` has the default group under the empty name."""
    worker.executor.share_among(running_call)
    loop = worker.event_loop
    if loop is None:
        _dispatch(worker, {name: _Threads(worker, limit) for name, limit in limits.items()})
    groups = {name: _Loop(worker, None if name else loop) for name in limits}
    worker.cancel_coroutine = lambda call: groups[call.callee.group].cancel(call)
    worker.start_thread(lambda: _dispatch(worker, groups), "raylite-inbox")
    groups[""].run()


def _dispatch(worker: Worker, groups: dict[str, _Threads] | dict[str, _Loop]) -> NoReturn:
    while True:
        worker.executor.await_inbox()
        while (call := worker.executor.claim_next()) is not None:
            try:
                groups[call.callee.group].add(call)
            except RuntimeError as error:  # The system refused a new thread.
                worker.handle_failure(call, error)


class _Threads:
    def __init__(self, worker: Worker, limit: int) -> None:
        self._worker = worker
        self._spare_count = limit
        self._calls: SimpleQueue[Call] = worker.new_queue()
        self._idle = threading.Semaphore(0)

    def add(self, call: Call) -> None:
        if self._spare_count and not self._idle.acquire(blocking=False):
            self._worker.start_thread(self._work)
            self._spare_count -= 1
        self._calls.put(call)

    def _work(self) -> None:
        while True:
            self._run(self._calls.get())
            self._idle.release()

    def _run(self, call: Call) -> None:
        running_call.set(call)
        if call.is_cancelled:
            self._worker.handle_failure(call, KeyboardInterrupt())
        else:
            self._worker.executor.run(call)
        running_call.set(None)


class _Loop:
    def __init__(self, worker: Worker, loop: asyncio.AbstractEventLoop | None) -> None:
        self._worker = worker
        self._needs_thread = loop is None
        self._loop = loop or worker.new_loop()
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        self._arguments = ArgumentReader(worker.executor)

    def run(self) -> NoReturn:
        while True:
            try:
                self._loop.run_forever()
            except SystemExit as error:  # From a task that the actor made itself.
                self._worker.exit_on(error)

    def add(self, call: Call) -> None:
        if self._needs_thread:
            self._worker.start_thread(self.run)
            self._needs_thread = False
        self._loop.call_soon_threadsafe(self._start, call)

    def cancel(self, call: Call) -> None:
        self._loop.call_soon_threadsafe(self._cancel, call)

    def _cancel(self, call: Call) -> None:
        if call.is_interruptible and call in self._tasks:
            self._tasks[call].cancel()

    def _start(self, call: Call) -> None:
        self._tasks[call] = call.asyncio_task = self._loop.create_task(self._run(call))

    async def _run(self, call: Call) -> None:
        try:
            await run_coroutine(self._worker, call, self._arguments)
        finally:
            del self._tasks[call]
