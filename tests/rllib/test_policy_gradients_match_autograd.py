"""The on-policy models and losses are written again here, and PyTorch differentiates them.

ci/libraries/rllib installs PyTorch and runs these.
"""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from numpy.testing import assert_allclose

from raylite.rllib._layers import Network, plan
from raylite.rllib._networks import Constant
from raylite.rllib._recurrent import Recurrent
from raylite.rllib.algorithms.ppo import PPOConfig

torch = pytest.importorskip("torch")
distributions = torch.distributions
close = partial(assert_allclose, rtol=2e-3, atol=2e-5)
PLAIN = Box(-1, 1, (4,))
# Observations, actions, and the parts of an action: n choices, or a vector of -n numbers.
SPACES = {
    "discrete": (PLAIN, Discrete(3), [3]),
    "box": (PLAIN, Box(-1, 1, (3,)), [-3]),
    "multi-discrete": (PLAIN, MultiDiscrete([2, 3]), [2, 3]),
    "tuple": (PLAIN, Tuple([Box(-1, 1, (2,)), Discrete(3), Box(-1, 1, (1,))]), [-2, 3, -1]),
    "masked": (Dict({"action_mask": Box(0, 1, (4,)), "seen": PLAIN}), Discrete(4), [4]),
}
LSTM = {"use_lstm": True, "lstm_cell_size": 5, "max_seq_len": 6}
MODELS = {
    "separate": {},
    "shared": {"vf_share_layers": True, "fcnet_activation": "relu", "free_log_std": False},
    "linear": {"fcnet_activation": "linear", "free_log_std": False},
    "lstm": {**LSTM, "lstm_use_prev_action": True, "lstm_use_prev_reward": True},
    "shared-lstm": {**LSTM, "vf_share_layers": True},
}


class Random(gymnasium.Env):
    def __init__(self, config):
        self.observation_space, self.action_space, _ = SPACES[config["kind"]]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        seen = self.observation_space.sample()
        if isinstance(seen, dict):
            seen["action_mask"] = self.np_random.permutation([0, 1, 1, self.np_random.integers(2)])
        return seen, {}

    def step(self, action):
        return self.reset()[0], self.np_random.normal(), self.np_random.random() < 0.15, False, {}


def leaf(array, leaves):
    leaves.append(torch.tensor(array, requires_grad=True))
    return leaves[-1]


def perceptron(mlp, signal, leaves):
    for number, layer in enumerate(leaf(each, leaves) for each in mlp.layers):
        if number and mlp.activation != "linear":
            signal = getattr(torch, mlp.activation)(signal)
        signal = signal @ layer[:, :-1].T + layer[:, -1]
    return signal


def twin(model, inputs, leaves):
    if isinstance(model, Constant):
        return leaf(model.get_weights(), leaves).expand(len(inputs), -1)
    if not isinstance(model, Recurrent):
        return perceptron(model, inputs, leaves)
    width = model._shape[0]
    driven = perceptron(model.encoder, inputs[:, :width], leaves).reshape(6, -1, 20)
    matrix, hiddens = leaf(model.matrix, leaves), []
    for step, memory in enumerate(inputs[:, width:].reshape(6, driven.shape[1], -1)):
        if step == 0:
            state = memory[:, model._columns.state]
        state = torch.where(memory[:, :1] > 0, state, memory[:, model._columns.state])
        gates = (
            driven[step] + torch.cat([state[:, :5], memory[:, model._columns.extras]], 1) @ matrix
        )
        admit, keep, emit, new = gates.split(5, 1)
        cell = keep.sigmoid() * state[:, 5:] + admit.sigmoid() * new.tanh()
        hiddens.append(emit.sigmoid() * cell.tanh())
        state = torch.cat([hiddens[-1], cell], 1)
    return perceptron(model.head, torch.cat(hiddens), leaves)


def split(parameters, parts):
    size = sum(map(abs, parts))
    logs = iter(parameters[:, size:].split([-n for n in parts if n < 0], 1))
    for n, own in zip(parts, parameters[:, :size].split(list(map(abs, parts)), 1), strict=True):
        if n > 0:
            yield distributions.Categorical(logits=own)
        else:
            yield distributions.Independent(distributions.Normal(own, next(logs).exp()), 1)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_policy_gradients(name, kind, model, build):
    settings = {"vf_loss_coeff": 0.7, "entropy_coeff": 0.3, "num_envs_per_worker": 3}
    settings.update({"kl_coeff": 0.4, "vf_clip_param": 2.0} if name == "PPO" else {})
    model = {"fcnet_hiddens": [7, 5], **MODELS[model]}
    algorithm = build(name, Random, env_config={"kind": kind}, model=model, **settings)
    runner, rng = algorithm.env_runner, np.random.default_rng(0)
    policy, weights = algorithm._policy, algorithm.get_weights()
    weights["model"] = 0.3 * rng.standard_normal(len(weights["model"]), np.float32)
    algorithm.set_weights(weights)
    batch = policy.postprocess(runner.run(lambda _: runner.sample(15), weights).output)
    batch = batch.rows(policy.sequences(45).ravel())
    inputs = policy.preprocess(batch.observations, batch.memory)
    # Whole sequences give what their single steps gave in acting.
    close(policy.read(policy.model.forward(inputs), inputs)[0], batch.parameters)
    policy.model.set_weights(weights["model"] * rng.uniform(0.2, 1.8, len(weights["model"])))

    leaves, parts, size = [], SPACES[kind][2], policy.spaces.action_size
    outputs = torch.cat([twin(p, torch.tensor(inputs), leaves) for p in policy.model.parts], 1)
    at = size if model.get("free_log_std", True) else -1
    values, parameters = outputs[:, at], outputs[:, np.delete(range(outputs.shape[1]), at)]
    if kind == "masked":
        parameters = parameters.masked_fill(torch.tensor(inputs[:, :4] == 0), -1e9)
    now, old = (list(split(each, parts)) for each in (parameters, torch.tensor(batch.parameters)))
    taken = (
        torch.tensor(batch.actions).reshape(len(inputs), -1).split([max(1, -n) for n in parts], 1)
    )
    logs = sum(d.log_prob(a if d.event_shape else a[:, 0]) for d, a in zip(now, taken, strict=True))
    gains, errors = torch.tensor(batch.advantages), (values - torch.tensor(batch.returns)).square()
    loss = -0.3 * sum(each.entropy() for each in now).mean()
    if name == "PPO":
        ratio = (logs - torch.tensor(batch.log_probabilities)).exp()
        assert ratio.min() < 0.95 and ratio.max() > 1.05 and errors.min() < 2 < errors.max()
        policy.config.clip_param = 0.05
        policy_loss = -torch.minimum(ratio * gains, ratio.clamp(0.95, 1.05) * gains).mean()
        kl = sum(map(distributions.kl_divergence, old, now)).mean()
        loss, errors = loss + 0.4 * kl, errors.clamp(max=2)
    else:
        policy_loss = -(logs * gains).mean()
    expected = torch.autograd.grad(loss + policy_loss + 0.7 * errors.mean(), leaves)

    statistics = {}
    found = algorithm._loss("default_policy").gradient(inputs, batch, statistics)
    close(found, torch.cat([each.ravel() for each in expected]))
    close(statistics["policy_loss"], policy_loss.item())


@pytest.mark.parametrize(
    ("shape", "model"),
    [
        ((84, 84, 4), {}),
        ((12, 9, 3), {"conv_activation": "tanh", "post_fcnet_hiddens": []}),
        ((42, 42, 4), {"conv_filters": [[8, [3, 3], 2]] * 4, "conv_activation": "elu"}),
        ((42, 42, 4), {"conv_filters": [[4, 4, 2]] * 4, "post_fcnet_hiddens": [9, 8]}),
        ((84, 84, 1), {"conv_filters": [[4, [8, 8], 4], [4, [4, 4], 2], [16, [11, 11], 1]]}),
        ((5,), {"fcnet_activation": "elu", "post_fcnet_hiddens": [6]}),
    ],
)
def test_a_network_is_the_same_as_its_twin_for_a_gpu(shape, model):
    from raylite.rllib._torch import TorchModel, sequential

    rng, layers = np.random.default_rng(0), plan(shape, 3, PPOConfig().training(model=model).model)
    ours = Network(layers, 1.0, rng)
    ours.set_weights(ours.get_weights() + 0.01 * rng.standard_normal(len(ours.get_weights())))
    theirs = TorchModel(partial(sequential, layers, ours.get_weights()), 3, 0, False)
    inputs, slopes = rng.random((7, *shape), np.float32), rng.standard_normal((7, 3), np.float32)
    for method in ("backward", "input_gradient")[: 1 + (len(shape) == 1)]:
        close(ours.forward(inputs), theirs.forward(inputs))
        close(getattr(ours, method)(slopes), getattr(theirs, method)(slopes), atol=1e-4)
