"""The base classes of custom modules that need no PyTorch to be imported."""

from __future__ import annotations

from typing import Any

__all__ = ["RLModule", "ValueFunctionAPI"]


class RLModule:
    """A subclass builds its layers in `setup`, and maps a batch to a dict in `_forward`."""

    def __init__(
        self,
        *,
        observation_space: Any = None,
        action_space: Any = None,
        inference_only: bool = False,
        learner_only: bool = False,
        model_config: dict[str, Any] | None = None,
        catalog_class: Any = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.inference_only, self.learner_only = inference_only, learner_only
        self.model_config = model_config or {}
        self.action_dist_cls: Any = None
        self.setup()

    def setup(self) -> None:
        """Build the layers."""

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        raise NotImplementedError(
            f"{type(self).__name__} must define _forward(), or else all of _forward_inference(), "
            "_forward_exploration() and _forward_train()."
        )

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._forward(batch, **kwargs)

    _forward_inference = _forward_exploration = _forward_train

    def forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._forward_inference(batch, **kwargs)

    def forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._forward_exploration(batch, **kwargs)

    def forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._forward_train(batch, **kwargs)

    def get_initial_state(self) -> dict[str, Any]:
        return {}

    def is_stateful(self) -> bool:
        return bool(self.get_initial_state())


class ValueFunctionAPI:
    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define compute_values().")
