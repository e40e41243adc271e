"""Lets a `TorchModelV2` be the whole model of DQN or of an on-policy algorithm."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from raylite._base.signatures import signature
from raylite.compat._ray.rllib._adapters import (
    as_space,
    has_values,
    joined,
    output_count,
    require_plain,
    restored,
    torch,
)
from raylite.rllib._settings import Settings
from raylite.rllib._spaces import Spaces

__all__ = [
    "DQNTorchModel",
    "FullyConnectedNetwork",
    "ModelV2",
    "SlimFC",
    "TorchModelV2",
    "normc_initializer",
]

_ACTIVATIONS = {"tanh": "Tanh", "relu": "ReLU", "elu": "ELU", "swish": "SiLU", "linear": "Identity"}


class TorchModelV2:
    """A subclass is also a `torch.nn.Module`, and defines `forward` and `value_function`."""

    def __init__(
        self, obs_space: Any, action_space: Any, num_outputs: int, model_config: Any, name: str
    ) -> None:
        if not isinstance(self, torch.nn.Module):
            raise TypeError(f"{type(self).__name__} must also be a subclass of torch.nn.Module.")
        self.obs_space, self.action_space, self.num_outputs = obs_space, action_space, num_outputs
        self.model_config, self.name, self.framework = model_config, name, "torch"

    def __call__(self, input_dict: Any, state: Any = None, seq_lens: Any = None) -> Any:
        batch = dict(input_dict)
        if "obs_flat" not in batch and torch.is_tensor(batch["obs"]):
            batch["obs_flat"] = batch["obs"]
        return self.forward(batch, state or [], seq_lens)

    def forward(self, input_dict: Any, state: Any, seq_lens: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def value_function(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define value_function().")

    def get_initial_state(self) -> list[Any]:
        return []

    @classmethod
    def _joint(cls, spaces: Spaces, config: Settings) -> Any:
        seen = space = as_space(spaces.observations)
        if spaces.observations["kind"] != "box":
            seen = as_space({"kind": "box", "shape": spaces.shape, "dtype": "float32"})
            seen.original_space = space
        arguments = (
            seen,
            as_space(spaces.actions),
            output_count(spaces),
            config.model,
            "default_model",
        )
        options = config.model["custom_model_config"]
        try:
            signature(cls.__init__).bind(None, *arguments, **options)
        except TypeError:  # It reads them from model_config instead.
            options = {}
        model = cls(*arguments, **options)
        require_plain(model, not hasattr(model, "custom_loss"))
        return _Joint(model, spaces, has_values(config))


ModelV2 = TorchModelV2


class _Joint(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, spaces: Spaces, has_values: bool) -> None:
        super().__init__()
        self.model, self._spaces, self._has_values = model, spaces, has_values

    def forward(self, inputs: Any) -> Any:
        batch = {"obs": restored(self._spaces.observations, inputs, True), "obs_flat": inputs}
        outputs = self.model(batch, [], None)
        if not (isinstance(outputs, (tuple, list)) and len(outputs) == 2):
            raise TypeError(f"{type(self.model).__name__}.forward() must return (outputs, state).")
        values = self.model.value_function() if self._has_values else None
        return joined(self.model, outputs[0], values, self._spaces)


def normc_initializer(std: float = 1.0) -> Callable[[Any], None]:
    """Make a function that gives each row of a matrix a random direction, and this length."""

    def initialize(tensor: Any) -> None:
        tensor.data.copy_(std * torch.nn.functional.normalize(torch.randn_like(tensor)))

    return initialize


class SlimFC(torch.nn.Sequential):  # type: ignore[misc]
    """A dense layer and its activation."""

    def __init__(
        self,
        in_size: int,
        out_size: int,
        initializer: Any = None,
        activation_fn: Any = None,
        use_bias: bool = True,
        bias_init: float = 0.0,
    ) -> None:
        layer = torch.nn.Linear(in_size, out_size, use_bias)
        (initializer or torch.nn.init.xavier_uniform_)(layer.weight)
        if use_bias:
            torch.nn.init.constant_(layer.bias, bias_init)
        if not callable(activation_fn):
            activation_fn = getattr(torch.nn, _ACTIVATIONS[activation_fn or "linear"])
        super().__init__(layer, activation_fn())


class DQNTorchModel(TorchModelV2, torch.nn.Module):  # type: ignore[misc]
    """A subclass's `forward` gives the value of each action."""

    def __init__(self, *arguments: Any) -> None:
        torch.nn.Module.__init__(self)
        TorchModelV2.__init__(self, *arguments)


class FullyConnectedNetwork(TorchModelV2, torch.nn.Module):  # type: ignore[misc]
    """The perceptron that `model_config` describes, for use inside a custom model."""

    def __init__(
        self, obs_space: Any, action_space: Any, num_outputs: int, model_config: Any, name: str
    ) -> None:
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        torch.nn.Module.__init__(self)
        setting = model_config.get
        hidden, later = setting("fcnet_hiddens") or [], setting("post_fcnet_hiddens") or []
        sizes = [math.prod(obs_space.shape), *hidden, *later]
        kinds = [setting("fcnet_activation")] * len(hidden)
        kinds += [setting("post_fcnet_activation")] * len(later)

        def body() -> Any:
            layers = zip(pairwise(sizes), kinds, strict=True)
            return torch.nn.Sequential(*(SlimFC(*n, normc_initializer(), k) for n, k in layers))

        self.num_outputs = num_outputs or sizes[-1]
        self._body = body()
        self._value_body = None if setting("vf_share_layers") else body()
        self._head = torch.nn.Identity()
        if num_outputs:
            self._head = SlimFC(sizes[-1], num_outputs, normc_initializer(0.01))
        self._value_head = SlimFC(sizes[-1], 1, normc_initializer(0.01))

    def forward(self, input_dict: Any, state: Any, seq_lens: Any) -> Any:
        self._inputs = input_dict["obs_flat"].float().flatten(1)
        self._features = self._body(self._inputs)
        return self._head(self._features), state

    def value_function(self) -> Any:
        features = self._features if self._value_body is None else self._value_body(self._inputs)
        return self._value_head(features)[:, 0]
