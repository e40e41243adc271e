"""The runs of trainers, as `raylite.train` has published them."""

from __future__ import annotations

import json
from typing import Any

from raylite.dashboard import _published
from raylite.dashboard._queries import Missing, Query, StateReader


def runs(_: Query) -> dict[str, Any]:
    reader = StateReader()
    rows = [summary for summary, _ in _published.read(reader, "train", None)]
    return reader.answer(rows=sorted(rows, key=lambda each: -each["start_time_ms"]))


def run(query: Query) -> dict[str, Any]:
    reader = StateReader()
    for summary, (details,) in _published.read(reader, "train", query["id"]):
        return reader.answer(row=summary, **json.loads(details))
    cause = " ".join(reader.gaps) or "The head keeps the latest ones, until it stops."
    raise Missing(f"No training run with the id {query['id']} is known. {cause}")
