"""The errors of the state API."""

__all__ = ["DataSourceUnavailable", "RayStateApiException", "ServerUnavailable"]


class RayStateApiException(Exception):
    """The answer would be incomplete."""


class DataSourceUnavailable(RayStateApiException):
    """A node did not answer."""


class ServerUnavailable(RayStateApiException, TimeoutError):
    """The daemon that was asked did not answer."""
