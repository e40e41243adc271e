"""The runs of datasets, as `raylite.data` has published them."""

from __future__ import annotations

from typing import Any

from raylite.dashboard import _published
from raylite.dashboard._queries import Missing, Query, StateReader


def runs(_: Query) -> dict[str, Any]:
    reader = StateReader()
    return reader.answer(rows=sorted(_read(reader, None), key=lambda each: -each["start_time_ms"]))


def run(query: Query) -> dict[str, Any]:
    reader = StateReader()
    if not (found := _read(reader, query["id"])):
        cause = " ".join(reader.gaps) or "The head keeps the latest ones, until it stops."
        raise Missing(f"No run of a dataset with the id {query['id']} is known. {cause}")
    return reader.answer(row=found[0])


def _read(reader: StateReader, key: str | None) -> list[dict[str, Any]]:
    return [summary for summary, _ in _published.read(reader, "data", key)]
