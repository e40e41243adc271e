"""`if log_once(key):` guards a message that is to be printed once in a process."""

from __future__ import annotations

__all__ = ["log_once", "reset_log_once"]

_seen: set[str] = set()


def log_once(key: str) -> bool:
    is_new = key not in _seen
    _seen.add(key)
    return is_new


def reset_log_once(key: str | None = None) -> None:
    if key is None:
        _seen.clear()
    else:
        _seen.discard(key)
