"""Status documents that any process of the cluster can read, such as Tune's for the dashboard."""

from __future__ import annotations

from typing import NamedTuple

from raylite._base.validators import nonempty_text, require
from raylite._client.runtime import require_runtime
from raylite._protocol import requests

__all__ = ["Document", "publish", "read"]

MAX_BYTES = 8 << 20


class Document(NamedTuple):
    key: str
    summary: bytes
    age_s: float  # Since it was last published.
    parts: list[bytes]


def publish(
    collection: str, key: str, summary: bytes, parts: dict[str, bytes | None] | None = None
) -> None:
    """Replace a document, without waiting. A part that is None keeps its earlier value."""
    nonempty_text("collection", collection)
    nonempty_text("key", key)
    require("summary", summary, (bytes,), "bytes")
    require("parts", parts, (dict, type(None)), "a dict from names to bytes")
    plain: dict[str, bytes | None] = {}
    for name, data in (parts or {}).items():
        nonempty_text("A name in parts", name)
        require(f"parts[{name!r}]", data, (bytes, type(None)), "bytes or None")
        plain[str.__str__(name)] = None if data is None else bytes(data)
    size = len(summary) + sum(len(data) for data in plain.values() if data)
    if size > MAX_BYTES:
        raise ValueError(
            f"The document {key!r} has {size} bytes, and the limit is {MAX_BYTES}. Publish less, "
            "or put() the data."
        )
    names = str.__str__(collection), str.__str__(key)
    require_runtime().client.tell(requests.PublishDocument(*names, bytes(summary), plain))


def read(collection: str, key: str | None = None, *, timeout: float = 30.0) -> list[Document]:
    """Return a collection's documents without their parts, or the one with this key, whole."""
    nonempty_text("collection", collection)
    if key is not None:
        nonempty_text("key", key)
    names = str.__str__(collection), key and str.__str__(key)
    try:
        rows = require_runtime().client.request(requests.ReadDocuments(*names), timeout_s=timeout)
    except TimeoutError:
        raise TimeoutError(
            f"The head did not answer in {timeout:g} s. It may be stopped, overloaded or cut off."
        ) from None
    return [Document(*row) for row in rows]
