"""Admits a replica's requests: `max_ongoing_requests` at once, and the rest in their order."""

from __future__ import annotations

import asyncio
import itertools
from collections import OrderedDict
from typing import Any

_TICKET_S = 2.0


class Gate:
    """Belongs to one event loop."""

    def __init__(self) -> None:
        self.ongoing = 0
        self._limit = 0
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._tickets: dict[int, asyncio.TimerHandle] = {}
        self._numbers = itertools.count(1)

    @property
    def has_room(self) -> bool:
        return self.ongoing < self._limit

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        self._admit()

    def try_enter(self) -> bool:
        if self.ongoing >= self._limit:
            return False
        self.ongoing += 1
        return True

    def leave(self) -> None:
        self.ongoing -= 1
        if self._waiting:
            self._admit()

    def occupy_until(self, future: asyncio.Future[Any]) -> None:
        """Take a slot at once, even beyond the limit, for work whose outcome nobody wants."""

        def end(_: object) -> None:
            future.exception()  # Or asyncio would log it.
            self.leave()

        self.ongoing += 1
        future.add_done_callback(end)

    def join(self, turn: asyncio.Future[None]) -> None:
        """Give the future the result None when it has a slot, unless it is done by then."""
        self._waiting[turn] = None
        self._admit()

    def withdraw(self, turn: asyncio.Future[None]) -> None:
        self._waiting.pop(turn, None)

    async def reserve(self) -> int:
        """Wait for a slot, and return the ticket that keeps it for a short time."""
        loop = asyncio.get_running_loop()
        self.join(turn := loop.create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave()
            raise
        ticket = next(self._numbers)
        self._tickets[ticket] = loop.call_later(_TICKET_S, self.give_back, ticket)
        return ticket

    def redeem(self, ticket: int | None) -> bool:
        """Take over a ticket's slot, if the ticket is still good."""
        if ticket not in self._tickets:
            return False
        self._tickets.pop(ticket).cancel()
        return True

    def give_back(self, ticket: int) -> None:
        if self.redeem(ticket):
            self.leave()

    def _admit(self) -> None:
        while self._waiting and self.ongoing < self._limit:
            turn, _ = self._waiting.popitem(last=False)
            if not turn.done():
                self.ongoing += 1
                turn.set_result(None)
