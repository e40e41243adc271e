"""The base classes of custom modules that need no PyTorch to be imported."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from raylite.rllib.algorithms import Algorithm

__all__ = ["MultiRLModule", "RLModule", "ValueFunctionAPI"]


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

    @staticmethod
    def from_checkpoint(path: Any) -> Any:
        """Load the module whose folder in RLlib's checkpoint this would be, or all of them by id.

        That is CHECKPOINT/learner_group/learner/rl_module, followed by a module's id.
        """
        folder, found, module_id = str(path).partition("/learner_group/learner/rl_module")
        if not found:
            example = Path(folder, "learner_group/learner/rl_module/default_policy")
            raise ValueError(f"Name a module inside a checkpoint, as in {example}.")
        algorithm = Algorithm.from_checkpoint(folder, num_gpus=0)
        algorithm.stop()
        if module_id := module_id.strip("/"):
            return algorithm.get_module(module_id)
        return {key: algorithm.get_module(key) for key in algorithm._policies}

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


class MultiRLModule:
    from_checkpoint = staticmethod(RLModule.from_checkpoint)


class ValueFunctionAPI:
    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define compute_values().")
