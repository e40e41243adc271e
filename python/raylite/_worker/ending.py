"""How a worker ends in good order: as a Python program does, so that what it has written is kept.

The main thread unwinds first, since its frames hold the actor. It then runs the actor's own
clean-up, waits for threads, runs the exit handlers, and leaves the rest to Python's finalisation.
`raylite._node.worker_exits` keeps the time.
"""

from __future__ import annotations

import atexit
import gc
import io
import signal
import sys
import threading
from _thread import get_ident
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from raylite._runtime import Runtime

_INTERRUPT = signal.SIGRTMIN + 7
_BUFFERS = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom


class WorkerEnded(SystemExit):
    """Unwinds the threads of a worker that is ending."""


class Ending:
    def __init__(self, runtime: Runtime) -> None:
        self.code: int | None = None  # Set once the worker is ending.
        self.main_thread = get_ident()  # Read now: gevent makes `threading` give a greenlet's id.
        self._runtime = runtime
        self._is_serving = True
        self._is_awaiting_threads = False
        runtime.service.handlers["abandon_threads"] = self._start_interrupting

    def begin(self, code: int) -> NoReturn:
        """Unwind the calling thread, and the main one."""
        if self.code is None:
            self.code = code
        if get_ident() == self.main_thread:
            self._is_serving = False
        elif self._is_serving:
            self._start_interrupting()
        raise WorkerEnded

    def catch_interrupts(self) -> None:
        signal.signal(_INTERRUPT, self._on_interrupt)

    def finish(self, release_user_code: Callable[[], None]) -> NoReturn:
        """To be called on the main thread, once that has unwound."""
        self._runtime.service.repeat = None
        self._runtime.client.tell("exiting", [])
        # The collector finalises a cycle in the order of its list, where a new file comes before
        # the buffer that wraps it. Collecting while both are reachable puts the buffer first.
        gc.collect()
        release_user_code()
        gc.collect()
        self._await_threads()
        atexit._run_exitfuncs()
        _flush_files()
        sys.exit(self.code)

    def _await_threads(self) -> None:
        main = threading.main_thread()
        names = [each.name for each in threading.enumerate() if not each.daemon and each != main]
        if names:
            self._runtime.client.tell("exiting", names)
        # This is Python's own wait, which also ends idle pools. Its finalisation would repeat it.
        wait, vars(threading)["_shutdown"] = vars(threading)["_shutdown"], lambda: None
        with suppress(WorkerEnded):
            self._is_awaiting_threads = True
            wait()
            self._is_awaiting_threads = False
        if names:
            self._runtime.client.tell("exiting", [])

    def _start_interrupting(self) -> None:
        self._runtime.service.repeat = self._interrupt
        self._runtime.client.wake_service()

    def _interrupt(self) -> bool:
        # Repeated, because a signal that lands just before a sleep does not end that sleep.
        if self._is_serving or self._is_awaiting_threads:
            signal.pthread_kill(self.main_thread, _INTERRUPT)
        return True

    def _on_interrupt(self, *_: object) -> None:
        if self._is_serving or self._is_awaiting_threads:
            self._is_serving = self._is_awaiting_threads = False
            raise WorkerEnded


def _flush_files() -> None:
    """Python never finalises what a running thread refers to, such as an actor and its files."""
    for each in gc.get_objects():
        if type(each) in _BUFFERS:
            try:
                each.flush()
            except OSError as error:
                print(f"Could not flush {each!r}: {error}", file=sys.stderr)
            except ValueError:
                pass  # It is closed.
