"""The service thread: it does what must happen while no other thread waits on the daemon.

The thread resolves futures, prints workers' output and the daemon's reports, delivers cancellations
and describes stacks. It sleeps when there is no such work.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from raylite._base.locks import RLock
from raylite._core.client.refs import ObjectRef
from raylite._core.client.results import get
from raylite._protocol import requests

if TYPE_CHECKING:
    from concurrent.futures import Future

    from raylite._core.client.client import Client, Running

_REPEAT_MS = 20
_JOIN_S = 5.0


class Service:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._futures: dict[ObjectRef[Any], dict[Future[Any], Running | None]] = {}
        self._lock = RLock()
        self._thread: threading.Thread | None = None
        self._printed_at = 0.0  # Infinite while the service thread is printing.
        self.handlers: dict[str, Callable[..., None]] = {
            "output": self._print_output,
            "report": self._print_report,
            "stacks": self.send_stacks,
        }
        self.repeat: Callable[[], bool] | None = None  # Called often, until it returns False.

    def start(self) -> None:
        thread = threading.Thread(target=self._serve, name="raylite-service", daemon=True)
        thread.start()
        self._thread = thread

    def join(self) -> None:
        """Wait for all output to be printed, however slow its reader, as `print` itself would.

        Other work gets little time, since a future's callback may be waiting for the caller.
        """
        thread, began_at = self._thread, time.monotonic()
        while thread is not None and thread is not threading.current_thread() and thread.is_alive():
            left_s = max(began_at, self._printed_at) + _JOIN_S - time.monotonic()
            if left_s <= 0:
                return
            thread.join(min(left_s, _JOIN_S))

    def thread_id(self) -> int:
        assert self._thread is not None and self._thread.native_id is not None
        return self._thread.native_id

    def send_stacks(self, loop: Any = None) -> None:
        with suppress(Exception):  # A failed `raylite stack` must not end this thread.
            from raylite._client.stack_capture import describe_threads

            self._client.tell(requests.ReportStacks(describe_threads(loop)))

    def forget_thread(self) -> None:
        self._thread = None

    def future_for(self, ref: ObjectRef[Any], is_awaited: bool | None) -> Future[Any]:
        """If `is_awaited` is None, the future signals readiness and reads no value."""
        from raylite._client.futures import AwaitedFuture, Readiness, RefFuture

        kinds = {True: AwaitedFuture, False: RefFuture, None: Readiness}
        future = kinds[is_awaited]()
        with self._lock:
            is_ready = self._client.subscribe(ref)
            if not is_ready:
                was_listening = bool(self._futures)
                try:
                    self._futures.setdefault(ref, {})[future] = self._client.begin_waiting(ref)
                finally:  # Even after Ctrl-C, since later futures assume a listening thread.
                    if not was_listening:
                        self._client.wake_service()
        if is_ready:
            self._resolve(future, ref)
        else:
            # The callback gets the id and no ref, or a kept future would keep the object alive.
            future.add_done_callback(partial(self._on_done, ref.binary()))
        return future

    def _on_done(self, object_id: bytes, future: Future[Any]) -> None:
        if future.cancelled() and not self._client.closed:
            ref = self._client.refs.from_binary(object_id)
            with self._lock:
                futures = self._futures.get(ref, {})
                self._end_waiting(futures.pop(future, None))
                if not futures:
                    self._futures.pop(ref, None)

    def _end_waiting(self, task: Running | None) -> None:
        if task is not None:
            self._client.end_waiting(task)

    def _serve(self) -> None:
        while not self._client.closed:
            self._client.rest(bool(self._futures), -1 if self.repeat is None else _REPEAT_MS)
            self._handle_notices()
            if self.repeat is not None and not self.repeat():
                self.repeat = None
        self._handle_notices()
        with self._lock:
            abandoned = list(self._futures)
        for ref in abandoned:
            self._complete(ref)

    def _handle_notices(self) -> None:
        for notice in self._client.take_notices():
            if isinstance(notice, ObjectRef):
                self._complete(notice)
            else:
                self.handlers[notice[0]](*notice[1:])

    def _complete(self, ref: ObjectRef[Any]) -> None:
        with self._lock:
            futures = self._futures.pop(ref, {})
        for future, task in futures.items():
            self._end_waiting(task)
            self._resolve(future, ref)

    def _resolve(self, future: Future[Any], ref: ObjectRef[Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                is_read = self._client.closed or getattr(future, "reads_value", True)
                value = get(self._client, ref, None) if is_read else None
            except BaseException as error:
                # The traceback would keep this frame, and so the ref, until a collection.
                future.set_exception(error.with_traceback(None))
            else:
                future.set_result(value)

    def _print_output(self, label: str, where: str, is_stderr: bool, data: bytes) -> None:
        lines = data.decode(errors="replace").removesuffix("\n").split("\n")
        text = "".join(f"({label} {where}) {line}\n" for line in lines)
        self._write(sys.stderr if is_stderr else sys.stdout, text)
        with suppress(Exception):  # The daemon has gone, and needs no receipt.
            self._client.tell(requests.AcknowledgeOutput(len(data)))

    def _print_report(self, text: str) -> None:
        self._write(sys.stderr, f"(raylite) {text}\n")

    def _write(self, stream: Any, text: str) -> None:
        self._printed_at = math.inf
        # A closed or broken stream must not end this thread. The text is still in the logs.
        with suppress(Exception):
            try:
                stream.write(text)
            except UnicodeEncodeError:
                stream.write(text.encode("ascii", "backslashreplace").decode())
            stream.flush()
        self._printed_at = time.monotonic()
