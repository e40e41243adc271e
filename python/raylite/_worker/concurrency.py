"""Actors that run several calls at once: on threads, or as coroutines.

A call is claimed only when it can start, so until then the daemon can still take it back.
"""

from __future__ import annotations

from contextvars import ContextVar
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import asyncio
    from queue import SimpleQueue

    from raylite._core.client.execution import Call, Executor
    from raylite._worker.worker import Worker

running_call: ContextVar[Call | None] = ContextVar("raylite_running")


class ThreadedCalls:
    """The main thread claims calls, and starts threads for them as they are needed."""

    def __init__(self, worker: Worker, limit: int) -> None:
        self._worker = worker
        self._executor = worker.executor
        self._limit = limit
        self._thread_count = 0
        self._calls: SimpleQueue[Call] = worker.new_queue()
        self._idle_threads: SimpleQueue[None] = worker.new_queue()  # An item per idle thread.

    def serve(self) -> NoReturn:
        self._executor.share_among(running_call)
        while True:
            self._executor.await_inbox()
            if self._thread_count == self._limit:
                self._idle_threads.put(self._idle_threads.get())
            self._start(self._executor.claim_next())

    def _start(self, call: Call | None) -> None:
        if call is None:
            return
        if not self._idle_threads.empty():
            self._idle_threads.get()
        else:
            try:
                self._worker.start_thread(self._work)
            except RuntimeError as error:
                self._worker.handle_failure(call, error)
                return
            self._thread_count += 1
        self._calls.put(call)

    def _work(self) -> None:
        while True:
            self._run(self._calls.get())
            self._idle_threads.put(None)

    def _run(self, call: Call) -> None:
        running_call.set(call)
        self._executor.run(call)
        running_call.set(None)


class AsyncCalls:
    """The event loop claims calls. A second thread wakes the loop when calls arrive."""

    def __init__(self, worker: Worker, loop: asyncio.AbstractEventLoop, limit: int) -> None:
        self._worker = worker
        self._executor = worker.executor
        self._loop = loop
        self._limit = limit
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        self._arguments = ArgumentReader(worker.executor)
        self._inbox_emptied: SimpleQueue[None] = worker.new_queue()
        self._is_backed_up = False

    def serve(self) -> NoReturn:
        self._executor.share_among(running_call)
        self._worker.cancel_coroutine = self._cancel_soon
        self._worker.start_thread(self._watch_inbox, "raylite-inbox")
        while True:
            try:
                self._loop.run_forever()
            except SystemExit as error:  # From a task that the actor made itself.
                self._worker.exit_on(error)

    def _watch_inbox(self) -> None:
        while True:
            self._executor.await_inbox()
            self._loop.call_soon_threadsafe(self._start_calls)
            self._inbox_emptied.get()

    def _start_calls(self) -> None:
        self._is_backed_up = False
        while len(self._tasks) < self._limit:
            call = self._executor.claim_next()
            if call is None:
                self._inbox_emptied.put(None)
                return
            self._tasks[call] = call.asyncio_task = self._loop.create_task(self._run(call))
        self._is_backed_up = True

    async def _run(self, call: Call) -> None:
        try:
            await run_coroutine(self._worker, call, self._arguments)
        finally:
            del self._tasks[call]
            if self._is_backed_up:
                self._is_backed_up = False
                self._loop.call_soon(self._start_calls)

    def _cancel_soon(self, call: Call) -> None:
        self._loop.call_soon_threadsafe(self._cancel, call)

    def _cancel(self, call: Call) -> None:
        # A task that is cancelled before its first step would never report back.
        if call.is_interruptible and call in self._tasks:
            self._tasks[call].cancel()


class ArgumentReader:
    """Reads arguments that may be on disk, without stopping the event loop or reordering calls."""

    def __init__(self, executor: Executor) -> None:
        from asyncio import Lock

        self._executor = executor
        self._lock = Lock()
        self.waiting_count = 0

    async def read(self, call: Call) -> Any:
        from asyncio import to_thread

        self.waiting_count += 1
        try:
            async with self._lock:
                if self._executor.must_fetch(call):
                    arguments = await to_thread(self._executor.prepare, call)
                    self._executor.move_here(call)
                else:
                    arguments = self._executor.prepare(call)
        finally:
            self.waiting_count -= 1
        if call.is_cancelled:
            raise KeyboardInterrupt
        return arguments


async def run_coroutine(worker: Worker, call: Call, arguments: ArgumentReader) -> None:
    running_call.set(call)
    try:
        if call.is_cancelled:
            raise KeyboardInterrupt
        if arguments.waiting_count or worker.executor.must_fetch(call):
            args, kwargs = await arguments.read(call)
        else:
            args, kwargs = worker.executor.prepare(call)
        call.is_interruptible = True
        assert call.callee.function is not None
        result = call.callee.function(*args, **(kwargs or {}))
        if type(result) is CoroutineType:
            result = await result
    except BaseException as error:
        worker.handle_failure(call, error)
    else:
        worker.executor.succeed(call, result)
    finally:
        args, kwargs, result, call.asyncio_task = (), None, None, None
