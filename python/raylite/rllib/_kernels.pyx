"""The loops of learning that NumPy would run slowly: an MLP's passes, Adam's step, and returns.

An MLP's signals have one column for each sample, and a last row of ones for the biases.
"""

cimport cython
from cpython.buffer cimport PyBUF_FORMAT, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport sqrtf
from libc.stddef cimport ptrdiff_t
from libc.string cimport strcmp

import numpy as np


cdef extern from "raylite/products.h":
    ctypedef struct Matrix "rl_matrix":
        float* data
        ptrdiff_t rows, columns, down, across

    bint rl_has_products()
    void rl_product(Matrix a, Matrix b, const float* tanhs, Matrix out)
    void rl_dots(Matrix a, Matrix b, Matrix out)


# Outside these sizes BLAS is faster: it has code for single vectors, and it blocks for the cache.
cdef enum:
    FEWEST_SAMPLES = 8
    MOST_SAMPLES = 2048
    MOST_WEIGHTS = 70_000

cdef object dot = np.dot, ndarray = np.ndarray, empty = np.empty, float32 = np.dtype(np.float32)
cdef object tanh = np.tanh


cdef Matrix matrix(array) except *:
    """View a float32 matrix, or a vector as one row. The caller keeps the array alive."""
    cdef Py_buffer view
    cdef Matrix found
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES | PyBUF_FORMAT)
    try:
        if not 1 <= view.ndim <= 2 or strcmp(view.format, b"f"):
            raise TypeError(f"Expected a float32 matrix, not {array.dtype} {array.shape}.")
        found.data = <float*>view.buf
        found.rows = view.shape[0] if view.ndim == 2 else 1
        found.columns = view.shape[view.ndim - 1]
        found.down, found.across = view.strides[0] // 4, view.strides[view.ndim - 1] // 4
        return found
    finally:
        PyBuffer_Release(&view)


cdef Matrix packed(array, ptrdiff_t rows, ptrdiff_t columns) except *:
    cdef Matrix found = matrix(array)
    if found.rows != rows or found.columns != columns:
        raise ValueError(f"Expected {rows} by {columns} numbers, not the shape {array.shape}.")
    if (columns > 1 and found.across != 1) or (rows > 1 and found.down != columns):
        raise ValueError("Expected a contiguous array.")
    return found


cdef object new_matrix(ptrdiff_t rows, ptrdiff_t columns, Matrix* out):
    """Allocate it at the start of a cache line, or every load of a vector would touch two."""
    space = empty(rows * columns + 16, float32)
    cdef float* start = matrix(space).data
    cdef size_t skipped = -<size_t>start % 64
    out[0] = Matrix(start + skipped // 4, rows, columns, columns, 1)
    return ndarray((rows, columns), float32, space, skipped)


cdef inline bint is_small(Matrix weights, ptrdiff_t samples) noexcept:
    return (
        rl_has_products()
        and FEWEST_SAMPLES <= samples <= MOST_SAMPLES
        and weights.rows * weights.columns <= MOST_WEIGHTS
    )


def forward(list layers, inputs, str activation):
    """Return the outputs, and each layer's input. `inputs` has one row for each sample."""
    cdef Matrix given = matrix(inputs), weights, signal, out
    cdef ptrdiff_t count = given.rows, number, row, at
    cdef list kept = [new_matrix(given.columns + 1, count, &signal)]
    for row in range(given.columns):
        for at in range(count):
            signal.data[row * count + at] = given.data[at * given.down + row * given.across]
    for number in range(len(layers)):
        for at in range((signal.rows - 1) * count, signal.rows * count):
            signal.data[at] = 1
        weights = matrix(layers[number])
        if weights.columns != signal.rows:
            raise ValueError(f"Expected {weights.columns - 1} inputs, not {signal.rows - 1}.")
        kept.append(new_matrix(weights.rows + 1, count, &out))
        body, signal_before, signal = kept[number + 1][:weights.rows], signal, out
        out.rows -= 1
        if is_small(weights, count):
            rl_product(weights, signal_before, NULL, out)
        else:
            dot(layers[number], kept[number], body)
        if number == len(layers) - 1:
            return body, kept
        if activation == "tanh":
            tanh(body, body)
        elif activation == "relu":
            for at in range(out.rows * count):
                out.data[at] = 0 if out.data[at] < 0 else out.data[at]


def backward(list layers, list kept, delta, str activation, gradient):
    """Given the gradient at the outputs, return that at the first layer's outputs.

    If `gradient` is a vector, fill it with the gradient by the weights.
    """
    cdef Matrix weights, signal, slopes, out, of_weights
    cdef ptrdiff_t count = matrix(delta).columns, number, at, end = 0
    cdef float* values
    cdef float* scaled
    for layer in layers:
        end += layer.size
    cdef float* whole = NULL if gradient is None else packed(gradient, 1, end).data
    for number in reversed(range(len(layers))):
        weights = matrix(layers[number])
        signal = packed(kept[number], weights.columns, count)
        slopes = packed(delta, weights.rows, count)
        end -= weights.rows * weights.columns
        if whole != NULL and is_small(weights, count):
            of_weights = Matrix(whole + end, weights.rows, weights.columns, weights.columns, 1)
            rl_dots(slopes, signal, of_weights)
        elif whole != NULL:
            own = gradient[end:end + weights.rows * weights.columns]
            dot(delta, kept[number].T, own.reshape(weights.rows, weights.columns))
        if number == 0:
            return delta
        earlier = new_matrix(weights.columns - 1, count, &out)
        values, scaled, is_done = signal.data, out.data, is_small(weights, count)
        if is_done:
            weights = Matrix(weights.data, out.rows, weights.rows, weights.across, weights.down)
            rl_product(weights, slopes, values if activation == "tanh" else NULL, out)
        else:
            np.matmul(layers[number][:, :out.rows].T, delta, earlier)
        delta = earlier
        if activation == "tanh" and not is_done:
            for at in range(out.rows * count):
                scaled[at] *= <float>1 - values[at] * values[at]
        elif activation == "relu":
            for at in range(out.rows * count):
                scaled[at] *= <float>(values[at] > 0)


def adam_step(weights, gradient, mean, square, float scale, float rate, float epsilon):
    """Update the moments with `gradient` times `scale`, and then the weights."""
    cdef ptrdiff_t at, size = matrix(weights).columns
    cdef float* moved = packed(weights, 1, size).data
    cdef float* slopes = packed(gradient, 1, size).data
    cdef float* means = packed(mean, 1, size).data
    cdef float* squares = packed(square, 1, size).data
    cdef float slope
    for at in range(size):
        slope = slopes[at] * scale
        means[at] = <float>0.9 * means[at] + <float>0.1 * slope
        squares[at] = <float>0.999 * squares[at] + <float>0.001 * slope * slope
        moved[at] -= rate * means[at] / (sqrtf(squares[at]) + epsilon)


@cython.wraparound(False)
def accumulate(float[:, ::1] sums, const float[:, ::1] carried):
    """From the last row to the first, add to each row the next one times `carried`."""
    cdef Py_ssize_t row, column
    if sums.shape[0] != carried.shape[0] or sums.shape[1] != carried.shape[1]:
        raise ValueError("The shapes differ.")
    for row in range(sums.shape[0] - 2, -1, -1):
        for column in range(sums.shape[1]):
            sums[row, column] += carried[row, column] * sums[row + 1, column]
