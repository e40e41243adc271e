"""The MLP's compiled passes against plain NumPy, at sizes around their tiles and their limits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from raylite.rllib._networks import MLP

FUNCTIONS = {
    "tanh": (np.tanh, lambda y: 1 - y * y),
    "relu": (lambda x: x.clip(0), lambda y: y > 0),
    "linear": (lambda x: x, lambda y: 1),
}


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("sizes", [[4, 64, 64, 2], [1, 7, 5, 1], [3, 2], [130, 600, 9]])
def test_passes(sizes, activation):
    rng, (function, slope) = np.random.default_rng(0), FUNCTIONS[activation]
    mlp = MLP(sizes, activation, 1.0, rng)
    mlp.set_weights(mlp.get_weights() + 0.01 * rng.standard_normal(len(mlp.get_weights())))
    for count in (1, 7, 8, 15, 16, 17, 64, 65, 150):
        inputs, delta = (rng.standard_normal((count, sizes[at]), np.float32) for at in (0, -1))
        signals = [inputs.astype(float)]
        for layer in mlp.layers:
            signal = signals[-1] @ layer[:, :-1].T + layer[:, -1]
            signals.append(signal if layer is mlp.layers[-1] else function(signal))
        assert_allclose(mlp.predict(np.asfortranarray(inputs)), signals[-1], atol=1e-4)
        assert_allclose(mlp.forward(inputs), signals[-1], atol=1e-4)
        found, of_inputs, expected = mlp.backward(delta), mlp.input_gradient(delta), []
        for layer, signal in zip(mlp.layers[::-1], signals[-2::-1], strict=True):
            expected.insert(0, np.column_stack([delta.T @ signal, delta.sum(0)]).ravel())
            delta = delta @ layer[:, :-1] * (1 if signal is signals[0] else slope(signal))
        assert_allclose(found, np.concatenate(expected), atol=1e-3)
        assert_allclose(of_inputs, delta, atol=1e-3)


def test_arrays_of_the_wrong_shape_are_refused():
    mlp = MLP([3, 4, 2], "tanh", 1.0, np.random.default_rng(0))
    with pytest.raises(ValueError, match="Expected 3 inputs, not 5"):
        mlp.predict(np.zeros((16, 5)))
    mlp.forward(np.zeros((16, 3)))
    with pytest.raises(ValueError, match="Expected 5 by 17"):
        mlp.backward(np.zeros((17, 2)))
