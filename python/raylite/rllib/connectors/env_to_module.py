"""What a function given as `env_to_module_connector` may return, alone or in a list."""

from __future__ import annotations

from typing import Any

__all__ = ["FlattenObservations", "MeanStdFilter"]


class FlattenObservations:
    """Observations become one vector. Only a custom `TorchRLModule` would get them otherwise."""

    def __init__(
        self,
        input_observation_space: Any = None,
        input_action_space: Any = None,
        *,
        multi_agent: bool = False,
    ) -> None:
        self.settings: dict[str, Any] = {"flatten_observations": True}


class MeanStdFilter:
    """Observations are normalised by their running mean and deviation."""

    def __init__(self, *, multi_agent: bool = False) -> None:
        self.settings: dict[str, Any] = {"observation_filter": "MeanStdFilter"}
