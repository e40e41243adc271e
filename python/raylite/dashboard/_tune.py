"""Tune's experiments, as `raylite.tune._dashboard_exporter` has published them."""

from __future__ import annotations

import json
from typing import Any

from raylite.dashboard import _published
from raylite.dashboard._queries import Missing, Query, StateReader


def experiments(_: Query) -> dict[str, Any]:
    reader = StateReader()
    found = [summary for summary, _ in _read(reader, None)]
    return reader.answer(rows=sorted(found, key=lambda each: -each["start_time_ms"]))


def experiment(query: Query) -> dict[str, Any]:
    """Return one experiment. Each of its trials comes with the curve of one metric."""
    reader = StateReader()
    found = _read(reader, query["id"])
    if not found:
        cause = " ".join(reader.gaps) or "The head keeps the latest ones, until it stops."
        raise Missing(f"No experiment with the id {query['id']} is known. {cause}")
    summary, texts = found[0]
    metrics = summary["metrics"]
    index = metrics.index(query["metric"]) if query.get("metric") in metrics else 0
    trials = [json.loads(text) for text in texts]
    for trial in trials:
        if summary["state"] == "abandoned" and trial["status"] == "RUNNING":
            trial["status"] = "INTERRUPTED"
        curves = trial.pop("curves")
        trial["values"] = curves[index] if index < len(curves) else []
    return reader.answer(row=summary, metric=metrics[index] if metrics else None, trials=trials)


def _read(reader: StateReader, key: str | None) -> _published.Published:
    found = _published.read(reader, "tune", key)
    for summary, _ in found:
        if summary["state"] == "abandoned" and (count := summary["counts"].pop("RUNNING", 0)):
            summary["counts"]["INTERRUPTED"] = count
    return found
