"""A worker that is a few threads of the driver.

Threads cannot be killed. So a worker's end is the closing of its channel: the daemon then treats it
as dead, and nothing that it still does counts as a result. Threads that go on get an exception,
which is raised at their next Python instruction.
"""

from __future__ import annotations

import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import compress, repeat
from operator import attrgetter
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn

from raylite._base.gpus import name_gpus
from raylite._base.validators import warn_ignored
from raylite._client.environment import GENERATION_VARIABLE
from raylite._client.runtime import Runtime
from raylite._core.client.interpreter import lower_interrupt_flag, raise_in_thread
from raylite._protocol import control, requests
from raylite._protocol.specs import JobSettings
from raylite._worker.ending import WorkerEnded
from raylite._worker.main import serve
from raylite._worker.worker import Worker

if TYPE_CHECKING:
    import asyncio

    from raylite._core.client.client import Client
    from raylite._core.client.execution import Call

_GRACE_S = 0.05  # Most threads end by themselves, which is tidier than being interrupted.
_CLOSED: Any = object()

current_worker: ContextVar[ThreadWorker | None] = ContextVar("raylite_worker")


def _raise_in(threads: Iterable[int], error: Any) -> bool:
    # The sum runs wholly in C, so no thread advances between being chosen and being signalled.
    count = sum(map(raise_in_thread, threads, repeat(error)))
    lower_interrupt_flag()
    return count > 0


class _Link(Runtime):
    on_loss: Callable[[], None]

    def daemon_lost(self) -> None:
        self.on_loss()


class _Queue(SimpleQueue[Any]):
    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        item = super().get(block, timeout)
        if item is _CLOSED:
            raise WorkerEnded
        return item


class ThreadWorker(Worker):
    @classmethod
    def connect(cls, sock: socket.socket, driver: Client) -> ThreadWorker:
        with ExitStack() as undo:
            undo.enter_context(sock)
            (_, welcome), fds = control.receive(sock)
            undo.callback(control.close_all, fds)
            link = _Link(sock, welcome, fds)
            undo.pop_all()
        return cls(link, driver)

    def __init__(self, link: _Link, driver: Client) -> None:
        super().__init__(link, driver)
        link.on_loss = self.end
        self.is_over = threading.Event()
        self._threads: list[threading.Thread] = []
        self._interruptible: set[int] = set()  # Threads in which `WorkerEnded` may be raised now.
        self._queues: list[_Queue] = []
        self._loops: list[asyncio.AbstractEventLoop] = []

    def supervise(self) -> None:
        """Run the worker, and clear up after it. No exception is ever thrown at this thread."""
        try:
            with suppress(RuntimeError):  # A thread was refused, which the daemon will report.
                self._runtime.service.start()
                self.start_thread(lambda: serve(self), "raylite::IDLE")
                self.is_over.wait()
        finally:
            self.end()
            for queue in self._queues * (len(self._threads) + 1):  # +1: a thread may be starting.
                queue.put(_CLOSED)
            for loop in self._loops:
                loop.call_soon_threadsafe(_unwind)
            self.disconnect()
        deadline = time.monotonic() + _GRACE_S
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        _raise_in(self._interruptible, WorkerEnded)
        for thread in self._threads:
            thread.join()
        for loop in self._loops:
            from raylite._worker.event_loops import close_loop

            with suppress(
                RuntimeError
            ):  # An interrupted thread has left the loop marked as running.
                close_loop(loop)
        self.executor.drop_callees()
        self.executor.callees.clear()
        self.instance = None

    def end(self) -> None:
        self.client.close(WorkerEnded)
        self.is_over.set()

    def disconnect(self) -> None:
        self._runtime.close()

    def forked(self) -> None:
        """In a child of this process, which must keep off the channel."""
        self.client.close(WorkerEnded)
        self._runtime.after_fork(in_child=True)

    def start_thread(self, target: Callable[[], object], name: str | None = None) -> None:
        thread = threading.Thread(target=self._run_thread, args=[target], name=name, daemon=True)
        with self._uninterrupted():
            thread.start()
            self._threads.append(thread)

    def new_queue(self) -> SimpleQueue[Any]:
        self._queues.append(queue := _Queue())
        return queue

    def new_loop(self, factory: Any = None) -> asyncio.AbstractEventLoop:
        with self._uninterrupted():
            self._loops.append(loop := super().new_loop(factory))
        return loop

    def _offer_post_mortem(self, call: Call, error: BaseException) -> None:
        """An IDE's debugger can stop at the error itself."""

    def _watch_imports(self) -> None:
        """Local mode has no fork server."""

    def show(self, name: str | None) -> None:
        name = name or ("IDLE" if self.constructor is None else self.constructor.name)
        threading.current_thread().name = f"raylite::{name}"
        self._runtime.channel.label = self._actor_repr  # For the state API.

    def handle_failure(self, call: Call, error: BaseException) -> None:
        if self.client.closed and self._pid == os.getpid():
            raise WorkerEnded
        super().handle_failure(call, error)

    def exit_on(self, error: BaseException) -> None:
        if self.client.closed and self._pid == os.getpid():
            raise WorkerEnded
        super().exit_on(error)

    def _run_thread(self, target: Callable[[], object]) -> None:
        current_worker.set(self)
        ident = threading.get_ident()
        try:
            try:
                self._interruptible.add(ident)
                if not self.client.closed:
                    target()
            finally:
                self._forbid_interrupts(ident)
        except BaseException:
            if not (self.client.closed or self.ref_client.closed):
                traceback.print_exc()
        self.end()

    def _report_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not self.client.closed:  # A killed process would not have complained either.
            super()._report_loop_error(loop, context)

    def _forbid_interrupts(self, ident: int) -> None:
        self._interruptible.discard(ident)
        raise_in_thread(ident, None)  # Withdraws any pending exception.
        lower_interrupt_flag()

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """Put off the worker's end. A thread or event loop that is half made cannot be undone."""
        ident = threading.get_ident()
        was_interruptible = ident in self._interruptible
        self._forbid_interrupts(ident)
        try:
            yield
        finally:
            if was_interruptible:
                self._interruptible.add(ident)
        if was_interruptible and self.client.closed:
            raise WorkerEnded

    def _begin(self, job: JobSettings, env_vars: dict[str, str], gpus: tuple[int, ...]) -> None:
        self.env_vars, self.gpu_slots = env_vars, gpus
        self.gpu_ids = name_gpus(gpus, self._runtime.node["gpu_ids"])
        wanted = {name: value for name, value in env_vars.items() if name != GENERATION_VARIABLE}
        if not wanted.items() <= os.environ.items():
            warn_ignored(
                "the runtime_env of tasks and actors in local mode",
                "they all share this process. Give env_vars to init()",
            )

    def _exit(self, code: int = 0) -> NoReturn:
        if self._pid != os.getpid():
            super()._exit(code)
        try:
            self.shut_down_instance()
        finally:
            self.end()
        raise WorkerEnded

    def _catch_interrupts(self) -> None:
        pass

    def _interrupt(self) -> bool:
        call = self._to_interrupt
        if call is None or call is not self.current_call():
            self._to_interrupt = None
            return False
        if not call.is_interruptible:
            return True
        with suppress(WorkerEnded):
            # Sent before the exception, so tasks submitted while unwinding are not cancelled.
            self.client.request(requests.TaskInterrupted(call.binary()))
        if_running = compress(self._interruptible, map(attrgetter("is_interruptible"), [call]))
        return not _raise_in(if_running, KeyboardInterrupt)


def _unwind() -> NoReturn:
    raise WorkerEnded
