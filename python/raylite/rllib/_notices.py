"""Notices that the user is given once."""

from __future__ import annotations

import sys

_given: set[str] = set()


def notice(text: str, detail: str = "") -> None:
    """The detail may differ from one occasion to the next."""
    if text not in _given:
        _given.add(text)
        print(f"rllib: {text}{detail}", file=sys.stderr, flush=True)
