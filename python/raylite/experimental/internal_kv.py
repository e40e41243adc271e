"""The cluster's key-value store. The head keeps it, across jobs and its own restarts.

Keys, values and namespaces are bytes; strings are encoded as UTF-8. The names are Ray's,
underscores included.
"""

from __future__ import annotations

from typing import TypeVar

from raylite import exceptions
from raylite._api.lifecycle import is_initialized
from raylite._base.validators import OptionTypeError, show
from raylite._client import runtime
from raylite._core.wire.messages import Request
from raylite._protocol.requests import KvDelete, KvGet, KvList, KvPut

__all__ = [
    "_internal_kv_del",
    "_internal_kv_exists",
    "_internal_kv_get",
    "_internal_kv_initialized",
    "_internal_kv_list",
    "_internal_kv_put",
]

_MAX_BYTES = 64 << 20
_T = TypeVar("_T")


def _internal_kv_initialized() -> bool:
    """Return whether the store can be used, which it can after `init`."""
    return is_initialized()


def _internal_kv_put(
    key: str | bytes,
    value: str | bytes,
    overwrite: bool = True,
    *,
    namespace: str | bytes | None = None,
) -> bool:
    """Store a value of up to 64 MiB, and return whether the key had one before."""
    if not isinstance(overwrite, bool):
        raise OptionTypeError(f"overwrite must be True or False, not {show(overwrite)}.")
    return _ask(KvPut(_space(namespace), _bytes("key", key), _bytes("value", value), overwrite))


def _internal_kv_get(key: str | bytes, *, namespace: str | bytes | None = None) -> bytes | None:
    """Return a key's value, or None."""
    return _ask(KvGet(_space(namespace), _bytes("key", key)))


def _internal_kv_exists(key: str | bytes, *, namespace: str | bytes | None = None) -> bool:
    return _internal_kv_get(key, namespace=namespace) is not None


def _internal_kv_del(
    key: str | bytes, *, del_by_prefix: bool = False, namespace: str | bytes | None = None
) -> int:
    """Delete a key, or all that start with it, and return how many there were."""
    return _ask(KvDelete(_space(namespace), _bytes("key", key), bool(del_by_prefix)))


def _internal_kv_list(prefix: str | bytes, *, namespace: str | bytes | None = None) -> list[bytes]:
    """Return the keys that start with `prefix`."""
    return _ask(KvList(_space(namespace), _bytes("prefix", prefix)))


def _space(namespace: str | bytes | None) -> bytes:
    return b"" if namespace is None else _bytes("namespace", namespace)


def _ask(request: Request[_T]) -> _T:
    if runtime.current is None:
        raise exceptions.RaySystemError("raylite is not running. Call init() to use its store.")
    return runtime.current.client.request(request)


def _bytes(name: str, value: object) -> bytes:
    if not isinstance(value, (str, bytes)):
        raise OptionTypeError(f"{name} must be bytes or a string, not {show(value)}. Encode it.")
    data = value.encode() if isinstance(value, str) else bytes(value)
    if len(data) > _MAX_BYTES:
        raise ValueError(
            f"The {name} has {len(data)} bytes, and the limit is {_MAX_BYTES} (64 MiB). Share "
            "large data with put() or through files."
        )
    return data
