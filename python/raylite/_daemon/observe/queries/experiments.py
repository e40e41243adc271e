"""Tune's experiments. Only the head has any."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylite._daemon.node import Node


def answer(node: Node, key: str | None) -> list[Any]:
    return node.telemetry.experiments.read(key)
