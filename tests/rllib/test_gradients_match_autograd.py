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


def td_loss(values, later, batch, weights, is_huber=True):
    targets = torch.tensor(batch.rewards) + torch.tensor(batch.discounts) * later.detach()
    losses = torch.nn.functional.huber_loss(
        values, targets, reduction="none", delta=1 if is_huber else 1e9
    )
    return (torch.tensor(weights) * losses).mean(), (values - targets).detach()


@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("double_q", [False, True])
def test_dqn(double_q, dueling, policy_of, draw):
    def q(twin, seen):
        out = twin(seen)
        return out[:, 3:] + out[:, :3] - out[:, :3].mean(1, keepdim=True) if dueling else out

    policy, target = (
        policy_of("DQN", "discrete", double_q=double_q, dueling=dueling, use_huber=dueling)
        for _ in "ab"
    )
    batch, weights = replayed(draw, np.arange(COUNT) % 3), abs(draw(COUNT))
    online, frozen, rows = Twin(policy.actor), Twin(target.actor), range(COUNT)
    best = q(online if double_q else frozen, batch.successors).argmax(1)
    values = q(online, batch.observations)[rows, batch.actions]
    loss, errors = td_loss(values, q(frozen, batch.successors)[rows, best], batch, weights, dueling)
    found = policy.gradient(batch, weights, target)
    close(found[0], gradient(loss, online.leaves))
    close(found[1], errors)


@pytest.mark.parametrize("dueling", [False, True])
def test_distributional_dqn(dueling, policy_of, draw):
    def logits(twin, seen):
        out = twin(seen).reshape(COUNT, -1, 5)
        return out[:, 3:] + out[:, :3] - out[:, :3].mean(1, keepdim=True) if dueling else out

    settings = {"num_atoms": 5, "v_min": -2, "v_max": 2, "dueling": dueling}
    policy, target = (policy_of("DQN", "discrete", **settings) for _ in "ab")
    batch, weights = replayed(draw, np.arange(COUNT) % 3), abs(draw(COUNT))
    online, atoms, rows = Twin(policy.actor), torch.linspace(-2, 2, 5), range(COUNT)
    best = (logits(online, batch.successors).softmax(2) @ atoms).argmax(1)
    later = logits(Twin(target.actor), batch.successors).softmax(2)[rows, best].detach()
    returns = torch.tensor(batch.rewards[:, None]) + torch.tensor(batch.discounts[:, None]) * atoms
    nearness = (1 - (returns.clamp(-2, 2)[:, :, None] - atoms).abs()).clamp(0)
    logs = logits(online, batch.observations).log_softmax(2)[rows, batch.actions]
    losses = -((later[:, :, None] * nearness).sum(1) * logs).sum(1)
    found = policy.gradient(batch, weights, target)
    close(found[0], gradient((torch.tensor(weights) * losses).mean(), online.leaves))
    close(found[1], losses.detach())


@pytest.mark.parametrize("name", ["DDPG", "TD3"])
def test_deterministic_actors(name, policy_of, draw):
    policy, rng = policy_of(name, "continuous"), np.random.default_rng
    batch, weights = replayed(draw, draw(COUNT, 3)), abs(draw(COUNT))
    actor, seen = Twin(policy.actor), batch.observations
    critics = {key: Twin(critic) for key, critic in policy.critics.items()}
    noise = 0.2 * (name == "TD3") * torch.tensor(rng(1).standard_normal((COUNT, 3), np.float32))
    actions = (actor(batch.successors).tanh() + noise.clamp(-0.5, 0.5)).clamp(-1, 1)
    later = least(critics, batch.successors, actions)[:, 0]
    found = policy.critic_gradients(batch, weights, policy.targets(batch, rng(1)))[0]
    for key, critic in critics.items():
        loss, _ = td_loss(critic(seen, batch.actions)[:, 0], later, batch, weights)
        close(found[key], gradient(loss, critic.leaves))
    _, errors = td_loss(least(critics, seen, batch.actions)[:, 0], later, batch, weights)
    close(policy.errors(batch, rng(1)), errors)

    penalty = ddpg._SATURATION_WEIGHT * actor(seen).square().sum(1).mean()
    loss = penalty - critics["critic"](seen, actor(seen).tanh()).mean()
    close(policy.actor_gradient(seen)[0], gradient(loss, actor.leaves))


def least(critics, *inputs):
    return torch.stack([critic(*inputs) for critic in critics.values()]).min(0).values


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_sac(kind, policy_of, draw):
    def soft_value(critics, seen):
        """Return Q less alpha log p, and log p, of the policy's actions."""
        if kind == "discrete":
            logs = actor(seen).log_softmax(1)
            soft = least(critics, seen) - policy.alpha * logs
            return (logs.exp() * soft).sum(1), (logs.exp() * logs).sum(1)
        means, log_stds = actor(seen).split(3, 1)
        normal = torch.distributions.Normal(means, log_stds.clamp(-20, 2).exp())
        drawn = means + normal.scale * torch.tensor(rng(1).standard_normal((COUNT, 3), np.float32))
        slopes = torch.distributions.TanhTransform().log_abs_det_jacobian(drawn, None)
        logs = (normal.log_prob(drawn) - slopes).sum(1)
        return least(critics, seen, drawn.tanh())[:, 0] - policy.alpha * logs, logs

    (policy, target), rng = (policy_of("SAC", kind) for _ in "ab"), np.random.default_rng
    actions = np.arange(COUNT) % 3 if kind == "discrete" else draw(COUNT, 3)
    batch, weights, actor = replayed(draw, actions), abs(draw(COUNT)), Twin(policy.actor)
    online, frozen = ({k: Twin(c) for k, c in each.critics.items()} for each in (policy, target))
    later, seen = soft_value(frozen, batch.successors)[0], batch.observations
    found = policy.critic_gradients(batch, weights, policy.targets(batch, target, rng(1)))[0]
    for key, critic in online.items():
        is_discrete = kind == "discrete"
        values = critic(seen)[range(COUNT), actions] if is_discrete else critic(seen, actions)[:, 0]
        close(found[key], gradient(td_loss(values, later, batch, weights)[0], critic.leaves))

    values, logs = soft_value(online, seen)
    found, entropy, _ = policy.actor_gradient(seen, rng(1))
    close(found, gradient(-values.mean(), actor.leaves))
    close(entropy, -logs.mean().item())


def test_adam_with_clipping(draw):
    model, twin = Constant(5), torch.zeros(5, requires_grad=True)
    ours, theirs = Adam(model), torch.optim.Adam([twin], lr=0.1, eps=1e-5)
    for step in draw(30, 5):
        ours.apply(step, 0.1, 2.0)
        twin.grad = torch.tensor(step)
        torch.nn.utils.clip_grad_norm_(twin, 2.0)
        theirs.step()
    close(model.get_weights(), twin.detach())
