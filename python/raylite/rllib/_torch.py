"""Puts any `torch.nn.Module` behind the model interface, and builds the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from raylite._base.extras import import_extra
from raylite._base.validators import show
from raylite.rllib._layers import Layer, Network
from raylite.rllib._networks import MLP, Array, torch_order

torch = import_extra("torch", "A custom model or a GPU", "torch")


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
        self.shapes = [tuple(each.shape) for each in self._tensors]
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


class GPUTwin(TorchModel):
    """Runs a built-in model on the GPU. Its weights keep their order, which any machine reads."""

    def __init__(self, host: MLP | Network, layers: list[Layer]) -> None:
        self.host, self._order = host, torch_order(host)
        weights = host.get_weights()[self._order]
        super().__init__(lambda: sequential(layers, weights), layers[-1].outputs, 0, True)
        self.shapes = list(host.shapes)

    def backward(self, output_gradient: Array) -> Array:
        gradient = np.empty(len(self._order), np.float32)
        gradient[self._order] = super().backward(output_gradient)
        return gradient

    def get_weights(self) -> Array:
        return self.host.get_weights()

    def set_weights(self, weights: Array) -> None:
        self.host.set_weights(weights)
        super().set_weights(weights[self._order])


def _array(tensor: Any) -> Array:
    return np.asarray(tensor.detach().cpu().numpy())


def _flat(tensors: list[Any]) -> Array:
    return _array(torch.cat([each.detach().reshape(-1) for each in tensors]))


def sequential(layers: list[Layer], weights: Array) -> Any:
    """Make the twin of a `Network`, with its weights."""
    nn = torch.nn
    activations = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "linear": nn.Identity}
    modules = [_ChannelsFirst()] if layers[0].kernel else []
    for layer in layers:
        if layer.kernel:
            modules.append(nn.ZeroPad2d((*layer.padding[1], *layer.padding[0])))
            modules.append(nn.Conv2d(layer.inputs, layer.outputs, layer.kernel, layer.stride))
        else:
            modules += [nn.Flatten(), nn.Linear(layer.inputs, layer.outputs)]
        modules.append(activations[layer.activation]())
    network = nn.Sequential(*modules)
    nn.utils.vector_to_parameters(torch.from_numpy(weights), network.parameters())
    return network


class _ChannelsFirst(torch.nn.Module):  # type: ignore[misc,name-defined]
    def forward(self, images: Any) -> Any:
        return images.permute(0, 3, 1, 2)
