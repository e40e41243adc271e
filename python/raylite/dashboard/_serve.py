"""Serve's applications, as its controller has published them, with their metrics."""

from __future__ import annotations

import json
from typing import Any

from raylite.dashboard import _published
from raylite.dashboard._prometheus import users_metrics
from raylite.dashboard._queries import Query, StateReader

_COUNTERS = {
    "serve_deployment_request_counter": "requests",
    "serve_deployment_error_counter": "errors",
    "serve_num_http_error_requests": "dropped",
}


def applications(_: Query) -> dict[str, Any]:
    """Each deployment gets running totals. The page takes rates from their differences."""
    reader = StateReader()
    published = _published.fetch(reader, "serve")
    status = json.loads(published[0].summary) if published else {"applications": {}, "url": None}
    rows = {}
    for app_name, app in status["applications"].items():
        for name, row in app["deployments"].items():
            row.update(dict.fromkeys(_COUNTERS.values(), 0), buckets=[])
            rows[app_name, name] = row
    boundaries: tuple[float, ...] = ()
    for family, series in users_metrics(reader) if rows else ():
        for tags, values in series:
            labels = dict(tags)
            row = rows.get((labels.get("application"), labels.get("deployment")))
            if row is None or labels.get("error_code", "503") != "503":
                continue
            if family.name in _COUNTERS:
                row[_COUNTERS[family.name]] += values[0]
            elif family.name == "serve_deployment_processing_latency_ms":
                row["buckets"], boundaries = values[:-1], family.boundaries
    return reader.answer(**status, boundaries_ms=boundaries)
