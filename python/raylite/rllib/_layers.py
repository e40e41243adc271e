"""A network of convolutions and dense layers, in NumPy, so that workers need no PyTorch for images.

Its weights lie in the order of its twin in _torch.py, which a learner with a GPU has.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raylite.rllib._networks import Array

_PATCH_BYTES = 1 << 20  # A convolution copies about this much at a time, which stays in the cache.
# Each activation, and its slope in terms of its output.
ACTIVATIONS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Any]]] = {
    "relu": (lambda x: np.maximum(x, 0, out=x), lambda y: y > 0),
    "tanh": (lambda x: np.tanh(x, out=x), lambda y: 1 - y * y),
    "elu": (lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))), lambda y: np.minimum(y, 0) + 1),
    "linear": (lambda x: x, lambda y: 1),
}


class Layer(NamedTuple):
    inputs: int
    outputs: int
    activation: str
    kernel: tuple[int, ...] = ()  # A dense layer has none.
    stride: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()  # Before and after, for the height and the width.


def plan(shape: tuple[int, ...], outputs: int, settings: dict[str, Any]) -> list[Layer]:
    """Lay out the built-in model. An image has the shape (height, width, channels)."""
    later = settings["post_fcnet_hiddens"]
    if len(shape) == 3:
        layers, width = _convolutions(shape, settings)
        later, dense = [256] if later is None else later, []
    else:
        layers, width = [], math.prod(shape)
        dense = [(size, settings["fcnet_activation"]) for size in settings["fcnet_hiddens"]]
    dense += [(size, settings["post_fcnet_activation"]) for size in later or ()]
    for size, activation in [*dense, (outputs, "linear")]:
        layers.append(Layer(width, size, activation))
        width = size
    return layers


def _convolutions(shape: tuple[int, ...], settings: dict[str, Any]) -> tuple[list[Layer], int]:
    """Kernels of 3 are padded. If the image is too small for that, all are, as in RLlib."""
    filters = settings["conv_filters"]
    if filters is None:
        is_large = min(shape[:2]) >= 64
        filters = [[16, 8, 4], [32, 4, 2]] if is_large else [[16, 3, 2], [32, 3, 2]]
    for pads_all in (False, True):
        layers, sides, channels = list[Layer](), np.array(shape[:2]), shape[2]
        for number, (count, *window) in enumerate(filters, 1):
            kernel, stride = (np.broadcast_to(each, 2) for each in window)
            extra = np.full(2, 2 * (kernel.max() == 3))
            if pads_all and (number < len(filters) or (sides < kernel).any()):
                extra = np.maximum((sides - 1) // stride * stride + kernel - sides, 0)
            if (sides + extra < kernel).any():
                break
            padding = tuple((each // 2, each - each // 2) for each in extra.tolist())
            window = [tuple(kernel.tolist()), tuple(stride.tolist()), padding]
            layers.append(Layer(channels, count, settings["conv_activation"], *window))
            sides, channels = (sides + extra - kernel) // stride + 1, count
        else:
            break
    return layers, int(sides.prod()) * channels


class Network:
    """A `Model` of these layers. Images stay (height, width, channels) until they are flattened."""

    def __init__(self, layers: list[Layer], last_gain: float, rng: np.random.Generator) -> None:
        self._layers = layers
        sizes = (each.outputs * (each.inputs * math.prod(each.kernel) + 1) for each in layers)
        self._weights = np.zeros(sum(sizes), np.float32)
        self._views = self._split(self._weights)
        self.shapes = [array.shape for pair in self._views for array in pair]
        for matrix, _ in self._views:
            gain = last_gain if matrix is self._views[-1][0] else math.sqrt(2)
            rng.standard_normal(dtype=np.float32, out=matrix)
            matrix *= gain / math.sqrt(matrix[0].size)
        self._signals: list[Array] = []

    def _split(self, vector: Array) -> list[tuple[Array, Array]]:
        views = []
        for layer in self._layers:
            shape = (layer.outputs, layer.inputs, *layer.kernel)
            matrix, bias, vector = np.split(vector, np.cumsum([math.prod(shape), layer.outputs]))
            views.append((matrix.reshape(shape), bias))
        return views

    def predict(self, inputs: Array) -> Array:
        return self._run(inputs)[-1]

    def forward(self, inputs: Array) -> Array:
        self._signals = self._run(inputs)
        return self._signals[-1].copy()

    def _run(self, inputs: Array) -> list[Array]:
        signals = [inputs]
        for number, (layer, (matrix, bias)) in enumerate(
            zip(self._layers, self._views, strict=True)
        ):
            if layer.kernel:
                windows, flat = _windows(signals[-1], layer), _by_patch(matrix)
                signal = np.empty((*windows.shape[:3], layer.outputs), np.float32)
                for part in _parts(windows):
                    patches = windows[part].reshape(-1, flat.shape[1])
                    np.dot(patches, flat.T, out=signal[part].reshape(-1, layer.outputs))
            else:
                signal = _flat(signals[-1], number > 0) @ matrix.T
            signal += bias
            signals.append(ACTIVATIONS[layer.activation][0](signal))
        return signals

    def backward(self, output_gradient: Array) -> Array:
        gradient = np.zeros_like(self._weights)
        self._propagate(output_gradient, gradient, False)
        return gradient

    def input_gradient(self, output_gradient: Array) -> Array:
        return self._propagate(output_gradient, np.zeros_like(self._weights), True)

    def _propagate(self, delta: Array, gradient: Array, to_inputs: bool) -> Array:
        signals, self._signals, views = self._signals, [], self._split(gradient)
        delta = np.asarray(delta, np.float32)
        for number, layer in reversed(list(enumerate(self._layers))):
            matrix, signal, goes_on = self._views[number][0], signals[number], number or to_inputs
            delta = delta * ACTIVATIONS[layer.activation][1](signals[number + 1])
            of_matrix, of_bias = views[number]
            of_bias[:] = delta.reshape(-1, layer.outputs).sum(0)
            if not layer.kernel:
                np.dot(delta.T, _flat(signal, number > 0), out=of_matrix)
                delta = delta @ matrix if goes_on else delta
                if number and signal.ndim == 4:
                    delta = delta.reshape(len(delta), -1, *signal.shape[1:3]).transpose(0, 2, 3, 1)
                continue
            windows = _windows(signal, layer)
            for part in _parts(windows):
                found = np.tensordot(delta[part], windows[part], ((0, 1, 2), (0, 1, 2)))
                of_matrix += found.transpose(0, 3, 1, 2)
            delta = _spread(delta, matrix, layer, signal.shape) if goes_on else delta
        return delta

    def get_weights(self) -> Array:
        return self._weights.copy()

    def set_weights(self, weights: Array) -> None:
        self._weights[:] = weights


def _windows(images: Array, layer: Layer) -> Array:
    """View (image, row, column, kernel's row, kernel's column, channel)."""
    if any(map(any, layer.padding)):
        images = np.pad(images, ((0, 0), *layer.padding, (0, 0)))
    (count, *sides, channels), images = images.shape, np.ascontiguousarray(images)
    places = ((n - k) // s + 1 for n, k, s in zip(sides, layer.kernel, layer.stride, strict=True))
    image, row, column, channel = images.strides
    strides = image, row * layer.stride[0], column * layer.stride[1], row, column, channel
    return np.ndarray((count, *places, *layer.kernel, channels), images.dtype, images, 0, strides)


def _parts(windows: Array) -> list[slice]:
    count = max(1, _PATCH_BYTES // windows[0].nbytes)
    return [slice(start, start + count) for start in range(0, len(windows), count)]


def _by_patch(matrix: Array) -> Array:
    return matrix.transpose(0, 2, 3, 1).reshape(len(matrix), -1)


def _flat(signal: Array, is_hidden: bool) -> Array:
    ordered = signal.transpose(0, 3, 1, 2) if is_hidden and signal.ndim == 4 else signal
    return ordered.reshape(len(signal), -1)


def _spread(delta: Array, matrix: Array, layer: Layer, shape: tuple[int, ...]) -> Array:
    """Return the gradient by a convolution's input, one place of the kernel at a time."""
    (top, bottom), (left, right) = layer.padding
    count, height, width, channels = shape
    total = np.zeros((count, top + height + bottom, left + width + right, channels), np.float32)
    rows, columns, flat = *delta.shape[1:3], delta.reshape(-1, layer.outputs)
    for down, across in np.ndindex(*layer.kernel):
        reached = total[:, down :: layer.stride[0], across :: layer.stride[1]][:, :rows, :columns]
        reached += (flat @ np.ascontiguousarray(matrix[:, :, down, across])).reshape(reached.shape)
    return total[:, top : top + height, left : left + width]
