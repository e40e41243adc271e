"""Whether the node is stopping, and the way for any part of the daemon to stop it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from raylite._core.node.loop import Loop
from raylite._daemon.log import Log


class Lifetime:
    def __init__(self, loop: Loop, log: Log, wind_down: Callable[[str], None]) -> None:
        self.is_stopping = False
        self._loop = loop
        self._log = log
        self._wind_down = wind_down

    def stop(self, reason: str, delay_s: float = 0) -> None:
        """Stop the node. Only the first call counts. `reason` ends a sentence, after "because"."""
        if not self.is_stopping:
            self.is_stopping = True
            self._log.write(f"Stopping, because {reason}.")
            self._loop.later(delay_s, partial(self._wind_down, reason))
