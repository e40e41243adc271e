"""The status documents of libraries' runs, whose summaries have a `state` and a `job_id`."""

from __future__ import annotations

import json
from typing import Any

from raylite.dashboard._queries import ANSWER_S, StateReader
from raylite.util import documents, state

Published = list[tuple[dict[str, Any], list[bytes]]]


def fetch(reader: StateReader, collection: str, key: str | None = None) -> list[documents.Document]:
    """Return none, and note the gap, if the head does not answer."""
    try:
        return documents.read(collection, key, timeout=ANSWER_S)
    except TimeoutError as error:
        reader.note({"head": str(error)})
        return []


def read(reader: StateReader, collection: str, key: str | None) -> Published:
    """Return summaries and parts. A run whose job has ended while it ran is "abandoned"."""
    published = fetch(reader, collection, key)
    found = [({**json.loads(each.summary), "age_s": each.age_s}, each.parts) for each in published]
    if running := [summary for summary, _ in found if summary["state"] == "running"]:
        jobs = reader.rows(state.list_jobs, filters=[("status", "=", "RUNNING")], limit=10_000)
        living = {job["job_id"] for job in jobs}
        for summary in running:
            if summary["job_id"] not in living and not reader.gaps:
                summary["state"] = "abandoned"
    return found
