"""The interface between algorithms and models, and the models that need only NumPy.

Weights and gradients are flat float32 vectors, so that sending, averaging and Adam are each a few
array operations whatever the model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from raylite.rllib import _kernels

Array = NDArray[Any]


class Model(Protocol):
    """Maps a batch of inputs to a batch of vectors. Derivatives are at the latest `forward`."""

    def predict(self, inputs: Array) -> Array:
        """Return the outputs, where no derivative will be asked for."""

    def forward(self, inputs: Array) -> Array: ...

    def backward(self, output_gradient: Array) -> Array:
        """Return the gradient with respect to the weights."""

    def input_gradient(self, output_gradient: Array) -> Array: ...

    def get_weights(self) -> Array: ...

    def set_weights(self, weights: Array) -> None: ...


class MLP:
    """A perceptron with tanh, ReLU or nothing between its layers.

    At this size the cost is the number of passes over memory. So activations have one column for
    each sample and a last row of ones: a layer, bias included, is then one product in each
    direction, and a loss sums over a few long rows, which NumPy does far faster than many short.
    """

    def __init__(
        self, sizes: Sequence[int], activation: str, last_gain: float, rng: np.random.Generator
    ) -> None:
        self.activation = activation
        self.shapes = [(outputs, inputs + 1) for inputs, outputs in pairwise(sizes)]
        self._spans = _spans([rows * columns for rows, columns in self.shapes])
        self._weights = np.zeros(self._spans[-1].stop, np.float32)
        self.layers = self._as_layers(self._weights)
        for layer in self.layers:
            gain = math.sqrt(2) if activation == "relu" else 1.0
            drawn = rng.standard_normal(layer[:, :-1].shape)
            drawn /= np.sqrt(np.square(drawn).sum(1, keepdims=True))
            layer[:, :-1] = drawn * (last_gain if layer is self.layers[-1] else gain)
        self._activations: list[Array] = []

    def _as_layers(self, vector: Array) -> list[Array]:
        return [vector[s].reshape(to) for s, to in zip(self._spans, self.shapes, strict=True)]

    def predict(self, inputs: Array) -> Array:
        return self._run(inputs)[0].T

    def forward(self, inputs: Array) -> Array:
        outputs, self._activations = self._run(inputs)
        return outputs.T

    def _run(self, inputs: Array) -> tuple[Array, list[Array]]:
        flat = np.asarray(inputs, np.float32).reshape(len(inputs), -1)
        return _kernels.forward(self.layers, flat, self.activation)

    def backward(self, output_gradient: Array) -> Array:
        gradient = np.empty_like(self._weights)
        self._propagate(output_gradient, gradient)
        return gradient

    def input_gradient(self, output_gradient: Array) -> Array:
        gradient: Array = np.dot(self.layers[0][:, :-1].T, self._propagate(output_gradient, None))
        return gradient.T

    def _propagate(self, output_gradient: Array, gradient: Array | None) -> Array:
        delta = np.ascontiguousarray(output_gradient.T, np.float32)
        return _kernels.backward(self.layers, self._activations, delta, self.activation, gradient)

    def get_weights(self) -> Array:
        return self._weights.copy()

    def set_weights(self, weights: Array) -> None:
        self._weights[:] = weights


class Constant:
    """Outputs that are learnt, and do not depend on the input."""

    def __init__(self, size: int) -> None:
        self._weights = np.zeros(size, np.float32)

    def predict(self, inputs: Array) -> Array:
        return self._weights[:, None].repeat(len(inputs), 1).T

    forward = predict

    def backward(self, output_gradient: Array) -> Array:
        return np.asarray(output_gradient.sum(0), np.float32)

    def input_gradient(self, output_gradient: Array) -> Array:
        return np.zeros((len(output_gradient), 1), np.float32)

    def get_weights(self) -> Array:
        return self._weights.copy()

    def set_weights(self, weights: Array) -> None:
        self._weights[:] = weights


class Joined:
    """Models that get the same input. Their outputs lie side by side."""

    def __init__(self, parts: Sequence[tuple[Model, int]]) -> None:
        self.parts = [model for model, _ in parts]
        self._columns = _spans([width for _, width in parts])
        self._spans = _spans([len(model.get_weights()) for model in self.parts])

    def predict(self, inputs: Array) -> Array:
        return side_by_side([part.predict(inputs) for part in self.parts])

    def forward(self, inputs: Array) -> Array:
        return side_by_side([part.forward(inputs) for part in self.parts])

    def backward(self, output_gradient: Array) -> Array:
        pairs = zip(self.parts, self._columns, strict=True)
        return np.concatenate([part.backward(output_gradient[:, own]) for part, own in pairs])

    def input_gradient(self, output_gradient: Array) -> Array:
        pairs = zip(self.parts, self._columns, strict=True)
        return np.asarray(sum(part.input_gradient(output_gradient[:, own]) for part, own in pairs))

    def get_weights(self) -> Array:
        weights = [part.get_weights() for part in self.parts]
        return np.concatenate(weights) if weights[1:] else weights[0]

    def set_weights(self, weights: Array) -> None:
        for part, span in zip(self.parts, self._spans, strict=True):
            part.set_weights(weights[span])


class Adam:
    def __init__(self, model: Model, epsilon: float = 1e-5) -> None:
        self._model = model
        self._epsilon = epsilon
        size = len(model.get_weights())
        self.state: dict[str, Array] = {
            "mean": np.zeros(size, np.float32),
            "square": np.zeros(size, np.float32),
            "steps": np.zeros(1, np.int64),
        }

    def apply(self, gradient: Array, rate: float, max_norm: float | None) -> float:
        """Take one step. Return the gradient's norm before clipping."""
        norm = math.sqrt(np.dot(gradient, gradient))
        if not math.isfinite(norm):
            raise FloatingPointError(
                "Training has diverged: the gradient is not finite. The weights are those from "
                "before this step. Lower lr, or scale the observations and rewards."
            )
        clip = max_norm / norm if max_norm is not None and norm > max_norm else 1.0
        mean, square = self.state["mean"], self.state["square"]
        self.state["steps"][0] = steps = int(self.state["steps"][0]) + 1
        if steps % 100 == 0:  # A dead unit's moments would decay into slow, subnormal numbers.
            mean[np.abs(mean) < 1e-25] = 0
            square[square < 1e-30] = 0
        correction, weights = math.sqrt(1 - 0.999**steps), self._model.get_weights()
        rate, epsilon = rate * correction / (1 - 0.9**steps), self._epsilon * correction
        gradient = np.ascontiguousarray(gradient, np.float32)
        _kernels.adam_step(weights, gradient, mean, square, clip, rate, epsilon)
        self._model.set_weights(weights)
        return norm


class RunningMeanStd:
    """The running mean and variance of vectors. The states of two streams merge exactly."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.set_state(np.zeros((3, *shape)))

    @staticmethod
    def of(batch: Array) -> Array:
        """Return the state that this batch alone would give: count, mean and variance."""
        mean = batch.mean(0, dtype=np.float64)
        return np.stack([np.full_like(mean, len(batch)), mean, batch.var(0, dtype=np.float64)])

    def merge(self, other: Array) -> None:
        count, mean, variance = self.state
        total, gap = count + other[0], other[1] - mean
        share = other[0] / total
        variance = (1 - share) * (variance + share * gap * gap) + share * other[2]
        self.set_state(np.stack([total, mean + share * gap, variance]))

    def set_state(self, state: Array) -> None:
        self.state = np.array(state, np.float64)
        count, mean, variance = self.state
        self.mean: Array = np.asarray(mean, np.float32)
        self.deviation: Array = np.where(count > 1, np.sqrt(variance + 1e-8), 1).astype(np.float32)


def torch_order(model: Model) -> Array:
    """Index a model's weights as PyTorch lays them out, with each bias after its whole matrix."""
    indexes = np.arange(len(model.get_weights()))
    if isinstance(model, Joined):
        pairs = zip(model.parts, model._spans, strict=True)
        return np.concatenate([span.start + torch_order(part) for part, span in pairs])
    if isinstance(model := getattr(model, "host", model), MLP):
        return np.concatenate([np.append(a[:, :-1], a[:, -1]) for a in model._as_layers(indexes)])
    return indexes


def side_by_side(blocks: Sequence[Array]) -> Array:
    """Join blocks of columns, in the memory order that `MLP` prefers."""
    return np.concatenate([block.T for block in blocks]).T


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]
