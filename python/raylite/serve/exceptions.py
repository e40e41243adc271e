"""The errors of Serve."""

from __future__ import annotations

from raylite.exceptions import TaskCancelledError

__all__ = [
    "BackPressureError",
    "DeploymentUnavailableError",
    "RayServeException",
    "RequestCancelledError",
]


class RayServeException(Exception):
    """The base of Serve's errors."""

    @property
    def message(self) -> str:
        return str(self)


class BackPressureError(RayServeException):
    """A request was dropped, since `max_queued_requests` were waiting. Over HTTP it is a 503."""

    def __init__(self, num_queued_requests: int, max_queued_requests: int) -> None:
        super().__init__(num_queued_requests, max_queued_requests)

    def __str__(self) -> str:
        return (
            f"The request was dropped, since {self.args[0]} others wait for a replica "
            f"(max_queued_requests={self.args[1]}). Try again later, or add replicas."
        )


class DeploymentUnavailableError(RayServeException):
    """The deployment was deleted, or none of its replicas can start. Over HTTP it is a 503."""


class RequestCancelledError(RayServeException, TaskCancelledError):
    """The request was cancelled, by `cancel()` or along with the request that made it."""

    def __init__(self, request_id: str | None = None) -> None:
        super().__init__()
        self.args = (request_id,)

    def __str__(self) -> str:
        return f"The request {self.args[0]} was cancelled."
