"""The documents of `raylite.util.documents`. The head keeps them in memory, unparsed."""

from __future__ import annotations

import time
from typing import NamedTuple

from raylite._core.scheduler.records import Member
from raylite._core.wire.messages import Dispatcher
from raylite._protocol import requests

_MAX_PER_COLLECTION = 50
_MAX_DOCUMENTS = 1000
_MAX_BYTES = 16 << 20


class _Document(NamedTuple):
    summary: bytes
    parts: dict[str, bytes]
    size_bytes: int
    updated_at: float


class Documents:
    def __init__(self) -> None:
        self._table: dict[tuple[str, str], _Document] = {}  # The least recently updated is first.

    def serve(self, dispatcher: Dispatcher[Member]) -> None:
        dispatcher.on(requests.ReadDocuments, self.read)

    def publish(
        self,
        sender: object,
        collection: str,
        key: str,
        summary: bytes,
        parts: dict[str, bytes | None],
    ) -> None:
        """A part that is None keeps its earlier value."""
        old = self._table.pop((collection, key)).parts if (collection, key) in self._table else {}
        merged = {name: old.get(name) if data is None else data for name, data in parts.items()}
        kept = {name: data for name, data in merged.items() if data is not None}
        size_bytes = len(collection + key) + len(summary) + sum(len(n) + len(kept[n]) for n in kept)
        self._table[collection, key] = _Document(summary, kept, size_bytes, time.monotonic())
        for name in [each for each in self._table if each[0] == collection][:-_MAX_PER_COLLECTION]:
            del self._table[name]
        while (
            len(self._table) > _MAX_DOCUMENTS
            or sum(each.size_bytes for each in self._table.values()) > _MAX_BYTES
        ):
            del self._table[next(iter(self._table))]

    def read(
        self, sender: object, collection: str, key: str | None
    ) -> list[tuple[str, bytes, float, list[bytes]]]:
        """Return the key, summary and age of each document, or of one with its parts."""
        now = time.monotonic()
        return [
            (name, each.summary, now - each.updated_at, list(each.parts.values()) if key else [])
            for (group, name), each in self._table.items()
            if group == collection and key in (None, name)
        ]
