"""`breakpoint()` on several threads: they take turns at the terminal."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_STEP_S = 1.0  # A thread that steps keeps the terminal, unless the step takes longer than this.


class _Terminal:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner: int | None = None
        self._owned_until = 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            while self._owner not in (None, me) and time.monotonic() < self._owned_until:
                self._changed.wait(_STEP_S / 4)
            self._owner, self._owned_until = me, float("inf")
        try:
            yield
        finally:
            with self._changed:
                if self._owner == me:
                    self._owned_until = time.monotonic() + _STEP_S

    def give_up(self) -> None:
        with self._changed:
            if self._owner == threading.get_ident():
                self._owner = None
                self._changed.notify_all()


_terminal = _Terminal()


def install() -> None:
    """Take over `breakpoint()`, unless an IDE, pytest or $PYTHONBREAKPOINT has."""
    pdb = sys.modules.get("pdb")
    is_plain = pdb is None or getattr(pdb.set_trace, "__module__", None) == "pdb"
    is_chosen = sys.breakpointhook is not sys.__breakpointhook__ or "PYTHONBREAKPOINT" in os.environ
    if is_plain and not is_chosen:
        sys.breakpointhook = _break


def uninstall() -> None:
    if sys.breakpointhook is _break:
        sys.breakpointhook = sys.__breakpointhook__


def await_prompt() -> None:
    """Wait while a task is at the prompt, so that the session does not end under it."""
    with _terminal.turn():
        _terminal.give_up()


def forget() -> None:
    """After a fork, the thread that had the terminal is gone."""
    global _terminal
    _terminal = _Terminal()


def _break(*, header: str | None = None, **options: Any) -> None:
    debugger = _debugger_class()()
    debugger.header = header
    debugger.set_trace(sys._getframe(1), **options)


@cache
def _debugger_class() -> Any:
    import pdb

    class Debugger(pdb.Pdb):
        header: str | None = None

        def interaction(self, *arguments: Any) -> None:
            with _terminal.turn():
                if self.header is not None:
                    self.message(self.header)
                    self.header = None
                super().interaction(*arguments)

        def set_continue(self) -> None:
            super().set_continue()
            _terminal.give_up()

        def set_quit(self) -> None:
            super().set_quit()
            _terminal.give_up()

    return Debugger
