"""Tells whether trials that wait may be stalled. They are not while any trial runs, anywhere."""

from __future__ import annotations

import time
from collections.abc import Callable

from raylite.tune import _session
from raylite.tune._actor_manager import OVERDUE_S

_NOTICE_AFTER_S = 10.0


class StallWatch:
    def __init__(
        self, running_elsewhere: Callable[[], list[str]], warn_once: Callable[[str], None]
    ) -> None:
        self._running_elsewhere = running_elsewhere
        self._warn_once = warn_once
        self._ran_at = self._asked_at = time.monotonic()
        self._others: list[str] = []

    def note_running(self) -> None:
        self._ran_at = time.monotonic()

    def may_be_stalled(self) -> bool:
        now = time.monotonic()
        if now - self._ran_at <= OVERDUE_S:
            return False
        # An experiment inside a trial would count that trial, which waits for this experiment.
        if now - self._asked_at > OVERDUE_S and _session.current is None:
            self._asked_at, self._others = now, self._running_elsewhere()
        if self._others and now - self._ran_at > _NOTICE_AFTER_S:
            self._warn_once(
                f"The trials wait for resources while the experiment {min(self._others)} runs its "
                "own. `raylite status` shows what they need, and what holds it."
            )
        return not self._others
