"""Each loss is written again here, as in its paper, and PyTorch differentiates it.

ci/libraries/rllib installs PyTorch and runs these.
"""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose

from raylite.rllib._networks import Adam, Constant
from raylite.rllib._returns import Transitions
from raylite.rllib.algorithms import ddpg

torch = pytest.importorskip("torch")
close = partial(assert_allclose, rtol=1e-3, atol=1e-5)
COUNT = 40
ACTIONS = {"discrete": Discrete(3), "continuous": Box(-1, 1, (3,))}


@pytest.fixture
def draw():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.fixture(params=["tanh", "relu"])
def policy_of(request, build, draw):
    def policy_of(name, kind, model=(), **settings):
        spaces = {"observation_space": Box(-9, 9, (4,)), "action_space": ACTIONS[kind]}
        model = {"fcnet_hiddens": [7, 5], "fcnet_activation": request.param, **dict(model)}
        policy = build(name, type("Env", (gymnasium.Env,), spaces), model=model, **settings)._policy
        for each in policy.models.values():
            each.set_weights(0.5 * draw(len(each.get_weights())))
        return policy

    return policy_of


class Twin:
    """An MLP's weights in PyTorch."""

    def __init__(self, mlp):
        self.leaves = [torch.tensor(layer, requires_grad=True) for layer in mlp.layers]
        self.activation = getattr(torch, mlp.activation)

    def __call__(self, *inputs):
        signal = torch.cat([torch.as_tensor(each) for each in inputs], 1)
        for number, layer in enumerate(self.leaves):
            signal = (self.activation(signal) if number else signal) @ layer[:, :-1].T + layer[
                :, -1
            ]
        return signal


def gradient(loss, leaves):
    return torch.cat([each.ravel() for each in torch.autograd.grad(loss, leaves)]).numpy()


def replayed(draw, actions):
    discounts = np.float32(0.9) * (draw(COUNT) > -1)
    return Transitions(draw(COUNT, 4), actions, draw(COUNT), discounts, draw(COUNT, 4))


def td_loss(values, later, batch, weights):
    targets = torch.tensor(batch.rewards) + torch.tensor(batch.discounts) * later.detach()
    losses = torch.nn.functional.huber_loss(values, targets, reduction="none")
    return (torch.tensor(weights) * losses).mean(), (values - targets).detach()


@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("double_q", [False, True])
def test_dqn(double_q, dueling, policy_of, draw):
    def q(twin, seen):
        out = twin(seen)
        return out[:, 3:] + out[:, :3] - out[:, :3].mean(1, keepdim=True) if dueling else out

    policy, target = (
        policy_of("DQN", "discrete", double_q=double_q, dueling=dueling) for _ in "ab"
    )
    batch, weights = replayed(draw, np.arange(COUNT) % 3), abs(draw(COUNT))
    online, frozen, rows = Twin(policy.actor), Twin(target.actor), range(COUNT)
    best = q(online if double_q else frozen, batch.successors).argmax(1)
    values = q(online, batch.observations)[rows, batch.actions]
    loss, errors = td_loss(values, q(frozen, batch.successors)[rows, best], batch, weights)
    found = policy.gradient(batch, weights, target)
    close(found[0], gradient(loss, online.leaves))
    close(found[1], errors)


def test_ddpg(policy_of, draw):
    policy = policy_of("DDPG", "continuous")
    batch, weights = replayed(draw, draw(COUNT, 3)), abs(draw(COUNT))
    actor, critic, seen = Twin(policy.actor), Twin(policy.critic), batch.observations
    later = critic(batch.successors, actor(batch.successors).tanh())[:, 0]
    loss, errors = td_loss(critic(seen, batch.actions)[:, 0], later, batch, weights)
    found = policy.critic_gradient(batch, weights, policy.targets(batch))
    close(found[0], gradient(loss, critic.leaves))
    close(policy.errors(batch), errors)

    penalty = ddpg._SATURATION_WEIGHT * actor(seen).square().sum(1).mean()
    loss = penalty - critic(seen, actor(seen).tanh()).mean()
    close(policy.actor_gradient(seen)[0], gradient(loss, actor.leaves))


def test_adam_with_clipping(draw):
    model, twin = Constant(5), torch.zeros(5, requires_grad=True)
    ours, theirs = Adam(model), torch.optim.Adam([twin], lr=0.1, eps=1e-5)
    for step in draw(30, 5):
        ours.apply(step, 0.1, 2.0)
        twin.grad = torch.tensor(step)
        torch.nn.utils.clip_grad_norm_(twin, 2.0)
        theirs.step()
    close(model.get_weights(), twin.detach())
