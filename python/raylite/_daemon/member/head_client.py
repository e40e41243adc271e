"""A node's requests to the head. If the head dies first, the next head is asked again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from raylite._core.cluster.bus import MessageBus
from raylite._core.scheduler.records import Member
from raylite._protocol.messages import Answer, Ask, NodeMessage
from raylite._protocol.requests import HeadRequest

_T = TypeVar("_T")


class HeadClient:
    def __init__(self, bus: MessageBus) -> None:
        self.head: Member | None = None
        self.is_registered = False  # With the present head.
        self._bus = bus
        self._unanswered: dict[int, tuple[Ask, Callable[[Any], None] | None]] = {}
        self._count = 0
        bus.on(Answer, self._answered)

    def ask(self, request: HeadRequest[_T], callback: Callable[[_T], None] | None = None) -> None:
        self._count += 1
        message = Ask(self._count, request.wire)
        self._unanswered[self._count] = message, callback
        self.tell(message)

    def tell(self, message: NodeMessage) -> bool:
        """Send a message that no later head needs. Return False if there is no head now."""
        if not self.is_registered or self.head is None or not self.head.is_alive:
            return False
        self._bus.send(self.head, message)
        return True

    def head_found(self, head: Member) -> None:
        self.head, self.is_registered = head, False

    def registered(self) -> None:
        self.is_registered = True
        for message, _ in self._unanswered.values():
            self.tell(message)

    def _answered(self, _: Member, number: int, answer: tuple[str, Any]) -> None:
        """During an outage of its journal, the head may answer twice."""
        if number in self._unanswered and (callback := self._unanswered.pop(number)[1]):
            callback(answer[1])
