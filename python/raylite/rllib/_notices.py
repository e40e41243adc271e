"""Notices that the user is given once."""

from __future__ import annotations

import sys

_given: set[str] = set()


def notice(text: str) -> None:
    if text not in _given:
        _given.add(text)
        print(f"rllib: {text}", file=sys.stderr, flush=True)
