"""Puts any `torch.nn.Module` behind the model interface, and builds the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from raylite._base.extras import import_extra
from raylite._base.validators import show
from raylite.rllib._networks import Array

torch = import_extra("torch", "A model for images, a custom model or a GPU", "torch")


class TorchModel:
    """The module stays in evaluation mode: dropout would make a policy differ from itself."""

    def __init__(self, make: Callable[[], Any], outputs: int, seed: int, on_gpu: bool) -> None:
        if on_gpu and not torch.cuda.is_available():
            raise RuntimeError(
                "num_gpus is above 0, but PyTorch sees no GPU. Install a CUDA build of PyTorch, "
                "or set num_gpus to 0."
            )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = make()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"custom_model must make a torch.nn.Module, not {show(module)}.")
        self._device = "cuda" if on_gpu else "cpu"
        self._module = module.to(self._device, torch.float32).eval()
        self._width = outputs
        buffers = [each for each in module.buffers() if each.is_floating_point()]
        self._tensors = [*module.parameters(), *buffers]
        self._inputs: Any = None
        self._outputs: Any = None

    def _tensor(self, array: Array) -> Any:
        return torch.from_numpy(np.array(array, np.float32, order="C")).to(self._device)

    def _run(self, inputs: Any) -> Any:
        outputs, expected = self._module(inputs), (len(inputs), self._width)
        if getattr(outputs, "shape", None) != expected:
            raise ValueError(
                f"{type(self._module).__name__}.forward() must return one tensor of shape (batch, "
                f"num_outputs), here {expected}, not {show(getattr(outputs, 'shape', outputs))}."
            )
        return outputs

    def predict(self, inputs: Array) -> Array:
        with torch.no_grad():
            return _array(self._run(self._tensor(inputs)))

    def forward(self, inputs: Array) -> Array:
        # Only critics are asked for `input_gradient`, and they take vectors.
        self._inputs = self._tensor(inputs).requires_grad_(inputs.ndim == 2)
        with torch.enable_grad():
            self._outputs = self._run(self._inputs)
        return _array(self._outputs)

    def _differentiate(self, output_gradient: Array, sources: list[Any]) -> Any:
        outputs, self._outputs, self._inputs = self._outputs, None, None
        gradient = self._tensor(output_gradient)
        return torch.autograd.grad(outputs, sources, gradient, materialize_grads=True)

    def backward(self, output_gradient: Array) -> Array:
        learnt = [each for each in self._tensors if each.requires_grad]
        found = iter(self._differentiate(output_gradient, learnt))
        return _flat([next(found) if t.requires_grad else t * 0 for t in self._tensors])

    def input_gradient(self, output_gradient: Array) -> Array:
        return _array(self._differentiate(output_gradient, [self._inputs])[0])

    def get_weights(self) -> Array:
        return _flat(self._tensors)

    def set_weights(self, weights: Array) -> None:
        pieces = self._tensor(weights).split([each.numel() for each in self._tensors])
        with torch.no_grad():
            for tensor, piece in zip(self._tensors, pieces, strict=True):
                tensor.copy_(piece.view(tensor.shape))


def _array(tensor: Any) -> Array:
    return np.asarray(tensor.detach().cpu().numpy())


def _flat(tensors: list[Any]) -> Array:
    return _array(torch.cat([each.detach().reshape(-1) for each in tensors]))


def perceptron(sizes: list[int], activation: str, last_gain: float) -> Any:
    layers = [torch.nn.Flatten()]
    for number in range(1, len(sizes)):
        layers.append(torch.nn.Linear(sizes[number - 1], sizes[number]))
        layers.append(torch.nn.ReLU() if activation == "relu" else torch.nn.Tanh())
    return _initialized(layers[:-1], last_gain)


def convolutional(
    shape: tuple[int, ...], outputs: int, filters: list[Any] | None, last_gain: float
) -> Any:
    """Make a network for images of shape (height, width, channels)."""
    height, width, channels = shape
    if filters is None:
        is_large = min(height, width) >= 64
        filters = [[16, 8, 4], [32, 4, 2]] if is_large else [[16, 3, 2], [32, 3, 2]]
    layers = [_ChannelsFirst()]
    for count, kernel, stride in filters:
        padding = 1 if np.max(kernel) == 3 else 0
        layers += [torch.nn.Conv2d(channels, count, kernel, stride, padding), torch.nn.ReLU()]
        channels = count
    layers.append(torch.nn.Flatten())
    try:
        features = torch.nn.Sequential(*layers)(torch.zeros(1, *shape)).shape[1]
    except RuntimeError as error:
        raise ValueError(
            f"conv_filters {filters} do not fit images of (height, width, channels) {shape}. Use "
            f"smaller kernels or strides. PyTorch says: {error}"
        ) from None
    layers += [torch.nn.Linear(features, 256), torch.nn.ReLU(), torch.nn.Linear(256, outputs)]
    return _initialized(layers, last_gain)


class _ChannelsFirst(torch.nn.Module):  # type: ignore[misc,name-defined]
    def forward(self, images: Any) -> Any:
        return images.permute(0, 3, 1, 2)


def _initialized(layers: list[Any], last_gain: float) -> Any:
    for layer in layers:
        if hasattr(layer, "weight"):
            gain = last_gain if layer is layers[-1] else 2**0.5
            torch.nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
            torch.nn.init.zeros_(layer.bias)
    return torch.nn.Sequential(*layers)
