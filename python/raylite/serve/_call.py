"""One request through a handle, from its arguments to its result.

A call waits for the responses among its arguments, then for a replica, and then for that
replica's answer. It is sent again only if it is certain that it has not begun.
"""

from __future__ import annotations

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple

import raylite
from raylite._base.notices import say
from raylite.serve import context
from raylite.serve._router import Lease, Refusal, Router, never_began
from raylite.serve.exceptions import RequestCancelledError


class Attempt(NamedTuple):
    """A stream that a replica was asked for."""

    items: Any
    following: Future[Attempt]  # The next attempt, if this one is refused.


class Call:
    def __init__(self, router: Router, method: str, model_id: str, is_stream: bool) -> None:
        self._parent = parent = context._request.get()
        self.id = parent.id if parent else context._new_request_id()
        self.model_id = model_id
        self.future: Future[Any] = Future()
        self.attempt: Future[Attempt] | None = Future() if is_stream else None
        self.ref: Any = None  # Of the latest attempt's result.
        self.is_read = self.is_cancelled = False
        self._router, self._method = router, method
        self._lock = threading.RLock()

    def start(
        self, args: list[Any], kwargs: dict[str, Any], inputs: dict[Any, Future[Any]]
    ) -> None:
        """`inputs` has the futures of further arguments, by position or name."""
        # The arguments are stored now, so that the caller may change them while the call waits.
        self._arguments: Any = raylite.put((args, kwargs))
        self._inputs, self._missing_count = inputs, len(inputs)
        self._resolved: dict[Any, Any] = {}
        if self._parent is not None:
            self._parent.children.add(self)
        if not inputs:
            self._router.submit(self)
        for future in list(inputs.values()):
            future.add_done_callback(self._take_input)

    def cancel(self) -> None:
        with self._lock:
            if self.future.done():
                return
            self.is_cancelled, ref = True, self.ref
        self._router.withdraw(self)
        if ref is not None and raylite.is_initialized() and not self._router.is_closed:
            raylite.cancel(ref, recursive=False)  # The replica cancels the request's own calls.
        self.fail(RequestCancelledError(self.id))

    def grant(self, lease: Lease) -> None:
        request = lease.ticket, self._method, self.id, self.model_id, self._resolved
        try:
            with self._lock:
                if self.is_cancelled:
                    raise RequestCancelledError(self.id)
                if self.attempt is None:
                    ref = self.ref = lease.actor.call.remote(request, self._arguments)
                else:
                    items = lease.actor.stream.remote(request, self._arguments)
                    ref = self.ref = items.completed()
                    present, self.attempt = self.attempt, Future()
                    present.set_result(Attempt(items, self.attempt))
            self._lease = lease
            ref.future().add_done_callback(self._take_answer)
        except Exception as error:
            self.fail(error)
            lease.end()

    def fail(self, error: BaseException) -> None:
        for future in (self.future, self.attempt):
            if future is not None:
                with suppress(InvalidStateError):
                    future.set_exception(error)
        self._finish()

    def _take_input(self, future: Future[Any]) -> None:
        if (error := future.exception()) is not None:
            self.fail(error)
            return
        with self._lock:
            self._missing_count -= 1
            if self._missing_count or self.future.done():
                return
            self._resolved = {place: each.result() for place, each in self._inputs.items()}
        self._router.submit(self)

    def _take_answer(self, answer: Future[Any]) -> None:
        error = answer.exception()
        outcome = answer.result() if error is None else error
        # A handler may return an error that it has caught, which says nothing of its own replica.
        mishap = outcome if isinstance(outcome, Refusal) else error
        self._lease.end(mishap)
        if self.is_cancelled:
            return
        if never_began(mishap):
            self._router.submit(self, is_retry=True)
        elif error is not None:
            self.fail(error)
        else:
            with suppress(InvalidStateError):
                self.future.set_result(outcome)
            self._finish()

    def _finish(self) -> None:
        self._arguments, self._inputs, self._resolved = None, {}, {}
        if self._parent is not None:
            self._parent.children.discard(self)

    def __del__(self) -> None:
        if self.is_read or self.is_cancelled or self._router.is_closed or not self.future.done():
            return
        if (error := self.future.exception()) is not None and _is_news(self._router, error):
            say(f"A request to {self._router.key} failed, and nothing read its response:\n{error}")


_reported: set[tuple[object, type]] = set()


def _is_news(router: Router, error: BaseException) -> bool:
    count = len(_reported)
    _reported.add((router.key, type(error)))
    return len(_reported) > count
