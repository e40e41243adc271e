"""Keeps an idle daemon asleep: its periodic work slows down, and shares its wake-ups."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from raylite._core.scheduler.scheduler import TICK_S

if TYPE_CHECKING:
    from raylite._core.node.loop import Loop
    from raylite._core.node.server import Server

_REST_S = 0.5
_CALM_TICKS = 20


def until_beat(period_s: float) -> float:
    """Return the time to the clock's next multiple of a period, so that timers fall together."""
    return period_s - time.monotonic() % period_s


class Pacer:
    """Calls `tick` often while anything goes on, and seldom once the node has been calm.

    `tick` gets the seconds since its last call, and returns whether it has work under way.
    """

    def __init__(
        self, loop: Loop, server: Server, tick: Callable[[float], bool], longest_s: float
    ) -> None:
        self._loop = loop
        self._server = server
        self._tick = tick
        self._rest_s = max(min(_REST_S, longest_s), TICK_S)
        self._calm_count = 0
        self._ticked_at = time.monotonic()
        self._timer = loop.later(TICK_S, self._run)

    def _rouse(self) -> None:
        if self._calm_count >= _CALM_TICKS:
            self._timer.cancel()
            self._timer = self._loop.later(TICK_S, self._run)
        self._calm_count = 0

    def _run(self) -> None:
        last, self._ticked_at = self._ticked_at, time.monotonic()
        is_busy = self._tick(self._ticked_at - last)
        self._calm_count = 0 if is_busy else self._calm_count + 1
        self._server.on_next_message = self._rouse
        is_resting = self._calm_count >= _CALM_TICKS
        self._timer = self._loop.later(
            until_beat(self._rest_s) if is_resting else TICK_S, self._run
        )
