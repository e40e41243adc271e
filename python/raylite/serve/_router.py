"""Hands out one deployment's replicas to the requests of one process. Any thread may use it.

A request waits here, and never in a replica, so a replica's death costs only what it had begun.
Other processes fill replicas too. A full one refuses a call at once, and the router then asks it
for a *ticket*, which keeps the replica's next free slot. So nothing polls.
"""

from __future__ import annotations

import random
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from raylite.exceptions import OutOfMemoryError, RayActorError, RayTaskError, TaskCancelledError
from raylite.serve._state import Row, Target
from raylite.serve.context import DeploymentID
from raylite.serve.exceptions import BackPressureError, DeploymentUnavailableError

_MAX_GUESSES = 64  # Models that a replica was asked for, and has not said that it has.


class Refusal(TaskCancelledError):
    """A replica's answer to a call that it has not begun. A stream raises it; others return it.

    It is a cancellation, so that the core does not report it if its caller has left.
    """

    def __init__(self, is_final: bool) -> None:
        super().__init__()
        self.is_final = is_final

    def __reduce__(self) -> tuple[Any, ...]:
        return Refusal, (self.is_final,)


def never_began(outcome: object) -> bool:
    """Whether a call with this result or error can go to another replica."""
    if isinstance(outcome, Refusal):
        return True
    return _is_death(outcome) and not getattr(outcome, "may_have_run", True)


def _is_death(outcome: object) -> bool:
    is_death = isinstance(outcome, (RayActorError, OutOfMemoryError))
    return is_death and not isinstance(outcome, RayTaskError)


class Waiter(Protocol):
    model_id: str

    def grant(self, lease: Lease) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class _Replica:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.models = set(target.models)  # With those that this router has just asked it for.
        self.in_flight = 0
        self.ticket: int | None = None
        self.is_full = False
        self.is_reserving = False
        self.is_gone = False

    def has_room(self) -> bool:
        if self.is_gone or self.in_flight >= self.target.max_ongoing_requests:
            return False
        return not self.is_full or self.ticket is not None

    def needs_ticket(self) -> bool:
        is_below_limit = self.in_flight < self.target.max_ongoing_requests
        return self.is_full and is_below_limit and not (self.is_reserving or self.is_gone)


class Lease:
    """The right to make one call of a replica. Its holder must call `end` or `abandon`."""

    __slots__ = ("_replica", "_router", "actor", "ticket")

    def __init__(self, router: Router, replica: _Replica) -> None:
        self._router, self._replica = router, replica
        self.actor = replica.target.actor
        self.ticket, replica.ticket = replica.ticket, None
        replica.in_flight += 1

    def end(self, outcome: object = None) -> None:
        self._router._release(self._replica, outcome)

    def abandon(self) -> None:
        if self.ticket is not None:
            self.actor.give_back.remote(self.ticket).future()
        self.end()


class Router:
    def __init__(
        self,
        key: DeploymentID,
        code: str | None,
        server: str | None,
        report_now: Callable[..., None],
    ) -> None:
        """A `server` limits and reports its own waiting requests, and is not among the targets."""
        self.key = key
        self.is_closed = False
        self._code, self._server, self._report_now = code, server, report_now
        self._lock = threading.RLock()  # A finalizer can cancel a request at any point.
        self._row: Row | None = None
        self._replicas: list[_Replica] = []
        self._waiting: OrderedDict[Waiter, None] = OrderedDict()
        self._is_pumping = False

    @property
    def queued_calls(self) -> int:
        return 0 if self._server else len(self._waiting)

    @property
    def has_replicas(self) -> bool:
        return bool(self._replicas)

    def has_model(self, model_id: str) -> bool:
        return any(model_id in replica.models for replica in self._replicas)

    def update(self, row: Row | None) -> None:
        with self._lock:
            was_available, self._row = self._error() is None, row
            known = {replica.target.id: replica for replica in self._replicas}
            replicas = []
            for target in row.targets if row else ():
                is_pinned = row is not None and self._code in row.codes
                is_eligible = target.code == self._code if is_pinned else target.is_public
                if is_eligible and target.id != self._server:
                    replica = known.get(target.id) or _Replica(target)
                    if target.models != replica.target.models:
                        replica.models = set(target.models)
                    replica.target = target
                    replicas.append(replica)
            self._replicas = replicas
            waiters = list(self._waiting) if was_available and self._error() else []
        for waiter in waiters:
            self._fail_if_unavailable(waiter)
        self._pump()

    def close(self) -> None:
        self.is_closed = True
        self.update(None)
        for waiter in list(self._waiting):
            self._fail_if_unavailable(waiter)

    def submit(self, waiter: Waiter, is_retry: bool = False) -> None:
        """Call the waiter's `grant` or `fail`, now or later, unless it is withdrawn first."""
        with self._lock:
            count = len(self._waiting)
            lease = None if count else self._lease(waiter)
            limit = self._row.max_queued_requests if self._row and not self._server else -1
            is_dropped = lease is None and not is_retry and 0 <= limit <= count
            if lease is None and not is_dropped:
                self._waiting[waiter] = None
                self._waiting.move_to_end(waiter, last=not is_retry)
        if lease is not None:
            waiter.grant(lease)
        elif is_dropped:
            waiter.fail(BackPressureError(count, limit))
        elif self.is_closed:
            self._fail_if_unavailable(waiter)
        elif self._row is None or self._row.error:  # The controller may know better already.
            self._report_now(partial(self._fail_if_unavailable, waiter))
        elif not count:
            if not self._row.targets:
                self._report_now()  # The deployment may have scaled to zero.
            self._pump()

    def try_lease(self, waiter: Waiter) -> Lease | None:
        with self._lock:
            return None if self._waiting else self._lease(waiter)

    def withdraw(self, waiter: Waiter) -> bool:
        with self._lock:
            return self._waiting.pop(waiter, True) is None

    def _error(self) -> str | None:
        if self._row is None:
            return f"There is no deployment {self.key}. It was deleted, or failed to deploy."
        return f"The deployment {self.key} is down. {self._row.error}" if self._row.error else None

    def _fail_if_unavailable(self, waiter: Waiter) -> None:
        if (error := self._error()) is not None and self.withdraw(waiter):
            waiter.fail(DeploymentUnavailableError(error))

    def _lease(self, waiter: Waiter) -> Lease | None:
        """Choose the less busy of two replicas, or for a model, one that has it."""
        free = [replica for replica in self._replicas if replica.has_room()]
        if not free:
            return None
        if model_id := waiter.model_id:
            chosen = min(free, key=lambda r: (model_id not in r.models, len(r.models), r.in_flight))
            if len(chosen.models) >= len(chosen.target.models) + _MAX_GUESSES:
                chosen.models = set(chosen.target.models)
            chosen.models.add(model_id)
        elif len(free) == 1:
            chosen = free[0]
        else:
            chosen = min(_random.sample(free, 2), key=lambda r: (r.ticket is None, r.in_flight))
        return Lease(self, chosen)

    def _release(self, replica: _Replica, outcome: object) -> None:
        with self._lock:
            replica.in_flight -= 1
            if isinstance(outcome, Refusal):
                replica.is_full = True
                replica.is_gone |= outcome.is_final
            elif _is_death(outcome):
                replica.is_gone = True
        if self._waiting:
            self._pump()

    def _pump(self) -> None:
        """Serve waiters while there is room, on one thread at a time, and never recursively."""
        with self._lock:
            if self._is_pumping:
                return
            self._is_pumping = True
        try:
            while True:
                with self._lock:
                    waiter = next(iter(self._waiting), None)
                    lease = None if waiter is None else self._lease(waiter)
                    if waiter is None or lease is None:
                        self._is_pumping = False
                        self._settle_tickets(waiter is not None)
                        return
                    self._waiting.pop(waiter, None)
                waiter.grant(lease)
        except BaseException:
            self._is_pumping = False
            raise

    def _settle_tickets(self, has_waiters: bool) -> None:
        for replica in self._replicas:
            actor = replica.target.actor
            if replica.ticket is not None:
                ticket, replica.ticket = replica.ticket, None
                actor.give_back.remote(ticket).future()
            elif has_waiters and replica.needs_ticket():
                replica.is_reserving = True
                answer = actor.reserve.remote().future()
                answer.add_done_callback(partial(self._take_ticket, replica))

    def _take_ticket(self, replica: _Replica, answer: Any) -> None:
        outcome = answer.exception() or answer.result()
        with self._lock:
            replica.is_reserving = False
            if isinstance(outcome, tuple):
                replica.ticket, replica.is_full = outcome
            elif never_began(outcome) or _is_death(outcome):
                replica.is_gone = True
        self._pump()


_random = random.Random()  # Choosing replicas must not draw from the program's own generator.
