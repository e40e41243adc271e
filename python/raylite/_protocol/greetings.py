"""What the hello and the answer of a handshake between nodes must hold. More is allowed."""

from __future__ import annotations

from typing import Any

from raylite._protocol.handshake import Message


def is_answer(answer: Message) -> bool:
    return _fits(answer.get("key"), 32) and type(answer.get("cluster")) is str


def is_hello(hello: Message) -> bool:
    if not (is_answer(hello) and _fits(hello.get("target"), 32)):
        return False
    match hello:
        case {"purpose": "fetch", "object": bytes(binary), "start": start}:
            return len(binary) == 16 and _fits(start, 63)
        case {"purpose": "check", "own_address": (str(), port)}:
            return _fits(port, 16)
        case {"purpose": str(purpose)}:
            return purpose not in ("fetch", "check")
    return False


def _fits(number: Any, bits: int) -> bool:
    return type(number) is int and 0 <= number < 1 << bits
