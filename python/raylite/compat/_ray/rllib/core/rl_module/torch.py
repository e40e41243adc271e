"""Lets a `TorchRLModule` be the whole model of an on-policy algorithm."""

from __future__ import annotations

from typing import Any

from raylite.compat._ray.rllib._adapters import (
    as_space,
    has_values,
    joined,
    require_plain,
    restored,
    torch,
)
from raylite.compat._ray.rllib.core.rl_module import RLModule
from raylite.rllib._module_view import ActionDistribution
from raylite.rllib._settings import Settings
from raylite.rllib._spaces import Spaces
from raylite.rllib.core.columns import Columns

__all__ = ["TorchRLModule"]


class TorchRLModule(torch.nn.Module, RLModule):  # type: ignore[misc]
    def __init__(self, **arguments: Any) -> None:
        torch.nn.Module.__init__(self)
        RLModule.__init__(self, **arguments)

    def forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self.forward_train(batch, **kwargs)

    def forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        with torch.no_grad():
            return super().forward_inference(batch, **kwargs)

    def forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        with torch.no_grad():
            return super().forward_exploration(batch, **kwargs)

    def get_inference_action_dist_cls(self) -> type[ActionDistribution]:
        return ActionDistribution.of(self._spaces)

    get_exploration_action_dist_cls = get_train_action_dist_cls = get_inference_action_dist_cls

    def get_state(self) -> dict[str, Any]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.load_state_dict({name: torch.as_tensor(array) for name, array in state.items()})

    @classmethod
    def _joint(cls, spaces: Spaces, config: Settings) -> Any:
        if not has_values(config):
            raise ValueError("DQN does not support a TorchRLModule. Give a plain torch.nn.Module.")
        seen = spaces.observations
        if config.flatten_observations and seen["kind"] != "box":
            seen = {"kind": "box", "shape": list(spaces.shape), "dtype": "float32"}
        module = cls(
            observation_space=as_space(seen),
            action_space=as_space(spaces.actions),
            model_config={**config.model, **config.model["custom_model_config"]},
        )
        module._spaces = spaces
        is_standard = cls.get_train_action_dist_cls is TorchRLModule.get_train_action_dist_cls
        require_plain(module, module.action_dist_cls is None and is_standard)
        if not hasattr(module, "compute_values"):
            raise TypeError(f"{cls.__name__} must define compute_values(), of ValueFunctionAPI.")
        return _Joint(module, seen, spaces)


class _Joint(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: TorchRLModule, seen: dict[str, Any], spaces: Spaces) -> None:
        super().__init__()
        self.rl_module, self._seen, self._spaces = module, seen, spaces

    def forward(self, inputs: Any) -> Any:
        module, name = self.rl_module, type(self.rl_module).__name__
        batch = {Columns.OBS: restored(self._seen, inputs, False)}
        run = module.forward_train if torch.is_grad_enabled() else module.forward_exploration
        outputs = run(batch)
        if not isinstance(outputs, dict) or Columns.ACTION_DIST_INPUTS not in outputs:
            raise TypeError(f"{name} must return a dict with Columns.ACTION_DIST_INPUTS.")
        if Columns.ACTIONS in outputs:
            raise ValueError(
                f"raylite does not support {name}'s choosing its own actions in training. Return "
                "Columns.ACTION_DIST_INPUTS without Columns.ACTIONS."
            )
        # A module may have changed its batch, as those do that take a mask out of it.
        batch = {Columns.OBS: restored(self._seen, inputs, False)}
        embeddings = outputs.get(Columns.EMBEDDINGS)
        values = module.compute_values(batch, *([] if embeddings is None else [embeddings]))
        return joined(module, outputs[Columns.ACTION_DIST_INPUTS], values, self._spaces)
