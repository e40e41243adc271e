"""Finds out whether gevent or eventlet has replaced the process's threads with greenlets.

raylite's threads wait in C, where a greenlet would keep all the others from running.
"""

from __future__ import annotations

import socket
import threading

_REMEDIES = {"gevent": "monkey.patch_all(thread=False)", "eventlet": "monkey_patch(thread=False)"}


def refuse_green_threads() -> None:
    if (library := _library_of(threading.get_ident)) in _REMEDIES:
        raise RuntimeError(
            f"{library} has replaced this process's threads with greenlets, and raylite needs real "
            f"ones. Patch with {library}.{_REMEDIES[library]}. Under gunicorn or Celery, choose "
            "a pool of threads or processes."
        )


def refuse_green_sockets() -> None:
    """A green socket belongs to one thread, and local mode's threads share theirs."""
    if (library := _library_of(socket.socket)) in _REMEDIES:
        raise ValueError(
            f"local_mode=True cannot work once {library} has patched the socket module. Leave out "
            "the one or the other."
        )


def _library_of(value: object) -> str:
    return value.__module__.partition(".")[0]
