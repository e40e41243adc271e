"""Describes one policy's model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

__all__ = ["RLModuleSpec"]


@dataclass
class RLModuleSpec:
    """`module_class` is a `TorchRLModule`, or None for the built-in model.

    The spaces always come from the environment or from the policy's `PolicySpec`.
    """

    module_class: Any = None
    observation_space: Any = None
    action_space: Any = None
    model_config: dict[str, Any] | None = None

    def _model(self) -> dict[str, Any]:
        if self.module_class is None:
            return dict(self.model_config or {})
        return {
            "custom_model": self.module_class,
            "custom_model_config": dict(self.model_config or {}),
        }
