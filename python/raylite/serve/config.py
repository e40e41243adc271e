"""The settings of autoscaling and of the HTTP servers."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from raylite._base.validators import ignored, nonempty_text, optional, refused, show, text
from raylite.serve._checks import Rule, check, not_negative, positive, whole

__all__ = ["AutoscalingConfig", "DeploymentMode", "HTTPOptions", "ProxyLocation"]


@dataclass(kw_only=True)
class AutoscalingConfig:
    """Keeps the running and waiting requests near `target_ongoing_requests` for each replica."""

    min_replicas: int = 1
    initial_replicas: int | None = None
    max_replicas: int = 1
    target_ongoing_requests: float = 2
    metrics_interval_s: float = 10.0
    look_back_period_s: float = 30.0
    aggregation_function: str = "mean"
    smoothing_factor: float = 1.0
    upscaling_factor: float | None = None
    downscaling_factor: float | None = None
    upscale_smoothing_factor: float | None = None
    downscale_smoothing_factor: float | None = None
    upscale_delay_s: float = 30.0
    downscale_delay_s: float = 600.0
    downscale_to_zero_delay_s: float | None = None
    policy: Any = None

    def __post_init__(self) -> None:
        check("autoscaling_config", vars(self), _AUTOSCALING_RULES)
        whole(self.min_replicas)("max_replicas", self.max_replicas)
        if self.initial_replicas is not None:
            whole(self.min_replicas, self.max_replicas)("initial_replicas", self.initial_replicas)


def _aggregation(name: str, value: Any) -> None:
    if value not in ("mean", "max", "min"):
        raise ValueError(f"{name} must be 'mean', 'max' or 'min', not {show(value)}.")


_AUTOSCALING_RULES: dict[str, Rule] = {
    "min_replicas": whole(0),
    "initial_replicas": optional(whole(0)),
    "max_replicas": whole(1),
    "target_ongoing_requests": positive,
    "metrics_interval_s": positive,
    "look_back_period_s": positive,
    "aggregation_function": _aggregation,
    "smoothing_factor": positive,
    "upscaling_factor": optional(positive),
    "downscaling_factor": optional(positive),
    "upscale_smoothing_factor": optional(positive),
    "downscale_smoothing_factor": optional(positive),
    "upscale_delay_s": not_negative,
    "downscale_delay_s": not_negative,
    "downscale_to_zero_delay_s": optional(not_negative),
    "policy": refused("Tune target_ongoing_requests and the delays instead."),
}


class ProxyLocation(str, Enum):
    """The nodes that listen for HTTP."""

    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"

    @classmethod
    def _missing_(cls, value: object) -> ProxyLocation:
        if value == "NoServer":
            return cls.Disabled
        raise ValueError(f"proxy_location must be one of {list(cls.__members__)}, not {value!r}.")


DeploymentMode = ProxyLocation


@dataclass(kw_only=True)
class HTTPOptions:
    """Where and how Serve listens. `max_body_bytes` and `queue_timeout_s` are raylite's own."""

    host: str = "127.0.0.1"
    port: int = 8000
    location: ProxyLocation | str | None = None
    root_path: str = ""
    request_timeout_s: float | None = None
    keep_alive_timeout_s: float = 90
    max_body_bytes: int = 100 << 20
    queue_timeout_s: float = 300
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile_password: str | None = field(default=None, repr=False)
    ssl_ca_certs: str | None = None
    middlewares: Any = None
    num_cpus: int = 0
    root_url: str = ""

    def __post_init__(self) -> None:
        for name in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs"):
            if isinstance(path := getattr(self, name), (str, os.PathLike)):
                setattr(self, name, os.path.abspath(path))
        check("http_options", vars(self), _HTTP_RULES)
        if bool(self.ssl_keyfile) != bool(self.ssl_certfile):
            raise ValueError("Give both ssl_keyfile and ssl_certfile for HTTPS, or neither.")


def _root_path(name: str, value: Any) -> None:
    text(name, value)
    if value and not (value.startswith("/") and value.isascii() and not value.endswith("/")):
        raise ValueError(f"{name} must be in ASCII, start with / and not end so, unlike {value!r}.")


def _no_password(name: str, value: Any) -> None:
    if value is not None:  # Unlike `refused`, this does not show the value.
        raise ValueError(
            f"raylite does not support {name}, since the head's journal would keep it. Decrypt "
            "the key into a file that only the nodes' user can read."
        )


_HTTP_RULES: dict[str, Rule] = {
    "host": nonempty_text,
    "port": whole(0, 65535),
    "location": optional(lambda _, value: ProxyLocation(value)),
    "root_path": _root_path,
    "request_timeout_s": optional(not_negative),
    "keep_alive_timeout_s": positive,
    "max_body_bytes": whole(0),
    "queue_timeout_s": positive,
    "ssl_keyfile": optional(text),
    "ssl_certfile": optional(text),
    "ssl_keyfile_password": _no_password,
    "ssl_ca_certs": optional(text),
    "middlewares": refused("Add middleware to the application that serve.ingress wraps.", []),
    "num_cpus": ignored("a proxy reserves no CPU", 0),
    "root_url": ignored("nothing uses it", ""),
}
