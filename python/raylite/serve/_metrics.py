"""Serve's own metrics, under Ray Serve's names."""

from __future__ import annotations

import asyncio

from raylite.serve.context import DeploymentID
from raylite.util.metrics import Counter, Histogram

_TAGS = "application", "deployment"
_BOUNDARIES_MS = [scale * step for scale in (0.1, 1, 10, 100, 1000, 10_000) for step in (1, 2, 5)]

_http_errors = Counter(
    "serve_num_http_error_requests",
    "HTTP requests that got a status of 400 or above, or whose client left (499).",
    (*_TAGS, "error_code"),
)


class ReplicaMetrics:
    def __init__(self, key: DeploymentID) -> None:
        tags = {"application": key.app_name, "deployment": key.name}
        self._seconds: list[float] = []
        self._loop = asyncio.get_running_loop()
        self._requests = Counter(
            "serve_deployment_request_counter", "Requests that replicas have finished.", _TAGS
        ).set_default_tags(tags)
        self.errors = Counter(
            "serve_deployment_error_counter", "Requests whose handler raised.", _TAGS
        ).set_default_tags(tags)
        self._latency_ms = Histogram(
            "serve_deployment_processing_latency_ms",
            "The time that a request spends in its replica.",
            _BOUNDARIES_MS,
            _TAGS,
        ).set_default_tags(tags)

    def count(self, seconds: float) -> None:
        """The requests of one turn of the event loop are recorded together, which costs less."""
        if not self._seconds:
            self._loop.call_soon(self._record)
        self._seconds.append(seconds)

    def _record(self) -> None:
        self._requests.inc(len(self._seconds))
        for seconds in self._seconds:
            self._latency_ms.observe(1000 * seconds)
        self._seconds.clear()


def count_http_error(key: DeploymentID | None, status: int) -> None:
    name, app_name = key or ("", "")
    _http_errors.inc(tags={"application": app_name, "deployment": name, "error_code": str(status)})
