"""A lock that Ctrl-C cannot leave held."""

from __future__ import annotations

import _thread


class RLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 may raise KeyboardInterrupt just after a `__enter__` in C, outside the block.

    An `__enter__` in Python has no such gap. `__exit__` stays in C, so no signal can precede it.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise
