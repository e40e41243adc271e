"""An LSTM between two models.

A recurrent policy's input is a flat observation followed by its *memory*: what the policy knew just
before. Rollouts keep the memory of each observation, so one step can be worked out alone, and a
sequence for learning can begin anywhere. A memory of zeros is the start of an episode. Its columns:

    FOLLOWS | the last reward | the last action | hidden state, cell state of each LSTM
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from raylite.rllib._networks import Array, Model

FOLLOWS, REWARD, ACTION = range(3)  # FOLLOWS: the previous row of a sequence is the previous step.


class Columns(NamedTuple):
    """Where one LSTM finds its parts of the memory."""

    extras: list[int]  # What it takes besides the observation.
    state: slice


class Recurrent:
    """A `Model`. `predict` takes single steps, and `forward` sequences of `length` steps.

    The rows of sequences are all first steps, then all second steps, and so on. The encoder's four
    blocks of outputs go to the input, forget and output gates, and to the cell.
    """

    def __init__(
        self,
        parts: tuple[Model, Model],
        shape: tuple[int, ...],
        columns: Columns,
        length: int,
        rng: np.random.Generator,
    ) -> None:
        self.encoder, self.head = parts
        self._shape, self._columns, self._length = shape, columns, length
        self._size = size = (columns.state.stop - columns.state.start) // 2
        drawn = rng.standard_normal((size + len(columns.extras), 4 * size), np.float32)
        self.matrix: Array = drawn / np.float32(math.sqrt(4 * size))
        self._ends = np.cumsum([len(self.encoder.get_weights()), self.matrix.size])
        self.state: Array = np.zeros((0, 2 * size), np.float32)  # After the latest `predict`.

    def _split(self, inputs: Array) -> tuple[Array, Array]:
        width = math.prod(self._shape)
        return inputs[:, :width].reshape(-1, *self._shape), inputs[:, width:]

    def _step(self, driven: Array, fed_back: Array, cell: Array) -> tuple[Array, Array, Array]:
        """Return the gates, the new cell and its tanh. A sigmoid is (tanh(x / 2) + 1) / 2."""
        size = self._size
        gates = fed_back @ self.matrix
        gates += driven
        sigmoids = gates[:, : 3 * size]
        sigmoids *= 0.5
        np.tanh(gates, out=gates)
        sigmoids *= 0.5
        sigmoids += 0.5
        cell = gates[:, size : 2 * size] * cell + gates[:, :size] * gates[:, 3 * size :]
        return gates, cell, np.tanh(cell)

    def predict(self, inputs: Array) -> Array:
        size, (seen, memory) = self._size, self._split(inputs)
        state = memory[:, self._columns.state]
        fed_back = np.concatenate([state[:, :size], memory[:, self._columns.extras]], 1)
        gates, cell, squashed = self._step(self.encoder.predict(seen), fed_back, state[:, size:])
        hidden = gates[:, 2 * size : 3 * size] * squashed
        self.state = np.concatenate([hidden, cell], 1)
        return self.head.predict(hidden)

    def forward(self, inputs: Array) -> Array:
        size, (seen, memory) = self._size, self._split(inputs)
        memory = memory.reshape(self._length, -1, memory.shape[1])
        driven = np.ascontiguousarray(self.encoder.forward(seen)).reshape(
            self._length, -1, 4 * size
        )
        self._follows = follows = memory[:, :, FOLLOWS, None].copy()
        follows[0] = 0
        state = memory[:, :, self._columns.state] * (1 - follows)
        self._fed_back = np.concatenate([state[..., :size], memory[:, :, self._columns.extras]], 2)
        self._cells = np.ascontiguousarray(state[..., size:])
        self._gates, self._squashed = np.empty_like(driven), np.empty_like(self._cells)
        hidden, cell = np.zeros_like(self._cells), np.zeros_like(self._cells[0])
        for step in range(self._length):
            self._fed_back[step, :, :size] += follows[step] * hidden[step - 1]
            self._cells[step] += follows[step] * cell
            gates, cell, squashed = self._step(
                driven[step], self._fed_back[step], self._cells[step]
            )
            self._gates[step], self._squashed[step] = gates, squashed
            np.multiply(gates[:, 2 * size : 3 * size], squashed, out=hidden[step])
        return self.head.forward(hidden.reshape(-1, size))

    def backward(self, output_gradient: Array) -> Array:
        size, squashed, follows = self._size, self._squashed, self._follows
        of_head = self.head.backward(output_gradient)
        of_hiddens = np.ascontiguousarray(self.head.input_gradient(output_gradient))
        admit, keep, emit, new = np.split(self._gates, 4, 2)
        slopes = [new * admit * (1 - admit), self._cells * keep * (1 - keep)]
        slopes += [squashed * emit * (1 - emit), admit * (1 - new * new)]
        of_gates = np.stack(slopes, 2)  # The loop multiplies these by the cell's or output's.
        into_cell, kept = emit * (1 - squashed * squashed), keep * follows
        back = np.ascontiguousarray(self.matrix[:size].T)
        of_hidden = of_cell = np.zeros_like(squashed[0])
        for step, own in reversed(list(enumerate(of_hiddens.reshape(squashed.shape)))):
            of_hidden = of_hidden + own
            of_cell = of_cell + of_hidden * into_cell[step]
            of_gates[step] *= np.stack([of_cell, of_cell, of_hidden, of_cell], 1)
            of_hidden = of_gates[step].reshape(-1, 4 * size) @ back * follows[step]
            of_cell *= kept[step]
        of_gates = of_gates.reshape(-1, 4 * size)
        of_matrix = self._fed_back.reshape(len(of_gates), -1).T @ of_gates
        return np.concatenate([self.encoder.backward(of_gates), of_matrix.ravel(), of_head])

    def input_gradient(self, output_gradient: Array) -> Array:
        raise TypeError("Only the critics of replay algorithms have this, and they have no LSTM.")

    def get_weights(self) -> Array:
        parts = [self.encoder.get_weights(), self.matrix.ravel(), self.head.get_weights()]
        return np.concatenate(parts)

    def set_weights(self, weights: Array) -> None:
        encoder, matrix, head = np.split(weights, self._ends)
        self.encoder.set_weights(encoder)
        self.matrix[:] = matrix.reshape(self.matrix.shape)
        self.head.set_weights(head)
