"""Advantages, n-step returns and priorities, against values worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from raylite.rllib._networks import RunningMeanStd
from raylite.rllib._replay import Buffer
from raylite.rllib._returns import Transitions, advantages, n_step, v_trace
from raylite.rllib.algorithms._apex import noise_levels
from raylite.rllib.algorithms.dqn import ApexDQNConfig
from support.toy_envs import Aim, Counter


@pytest.fixture
def fragment(build):
    """Five steps of two copies. Each sees 0 1 2 (3) 0 1 (2), and earns 1 2 3 1 2."""

    def fragment(end, **settings):
        algorithm = build(
            "PPO", Counter, env_config={"end": end}, num_envs_per_worker=2, **settings
        )
        return algorithm._env_runners._runner.sample(5)

    return fragment


# With V(s) = 10 (s + 1) and gamma 1/2, the errors r + V'/2 - V are 1, -3, x, 1, -3. At a true end
# x = 3 - 30, and at a time limit x = 3 + 20 - 30. Each advantage adds a quarter of the next.
@pytest.mark.parametrize(
    ("end", "settings", "expected"),
    [
        ("terminated", {}, [-1.4375, -9.75, -27, 0.25, -3]),
        ("truncated", {}, [-0.1875, -4.75, -7, 0.25, -3]),
        ("never", {"horizon": 3}, [-0.1875, -4.75, -7, 0.25, -3]),
    ],
)
def test_advantages(end, settings, expected, fragment):
    steps = fragment(end, **settings)
    values = 10 * (steps.observations[:, 0] + 1)
    assert_allclose(advantages(steps, values, gamma=0.5, lambda_=0.5).T, [expected] * 2)


def test_v_trace(fragment):
    """The errors are 1, -3, -7, 1, -3 as above, and the ratios count as 0.5, 1, 1, 0.5, 1."""
    steps = fragment("truncated")
    values, ratios = 10 * (steps.observations[:, 0] + 1), np.repeat([0.5, 4, 1, 0.5, 2], 2)
    gaps, gains = v_trace(steps, values, ratios, gamma=0.5, lambda_=1, most=1)
    assert_allclose(gaps.T, [[-1.125, -6.5, -7, -0.25, -3]] * 2)
    assert_allclose(gains.T, [[-2.25, -6.5, -7, -0.5, -3]] * 2)
    for on_policy in v_trace(steps, values, np.ones(10), gamma=0.5, lambda_=0.5, most=1):
        assert_allclose(on_policy, advantages(steps, values, gamma=0.5, lambda_=0.5))


@pytest.mark.parametrize(
    ("end", "ahead", "rewards", "discounts", "successors"),
    [
        ("terminated", 1, [1, 2, 3, 1, 2], [0.5, 0.5, 0, 0.5, 0.5], [1, 2, 3, 1, 2]),
        ("terminated", 2, [2, 3.5, 3, 2, 2], [0.25, 0, 0, 0.25, 0.5], [2, 3, 3, 2, 2]),
        ("truncated", 2, [2, 3.5, 3, 2, 2], [0.25, 0.25, 0.5, 0.25, 0.5], [2, 3, 3, 2, 2]),
        ("truncated", 9, [2.75, 3.5, 3, 2, 2], [0.125, 0.25, 0.5, 0.25, 0.5], [3, 3, 3, 2, 2]),
    ],
)
def test_n_step_returns(end, ahead, rewards, discounts, successors, fragment):
    found = n_step(fragment(end), 0.5, ahead)
    assert_allclose(found.observations[::2, 0], [0, 1, 2, 0, 1])
    assert_allclose(found.rewards[::2], rewards)
    assert_allclose(found.discounts[::2], discounts)
    assert_allclose(found.successors[::2, 0], successors)


def test_rewards_are_clipped_for_learning_and_not_for_results(build, fragment):
    assert_allclose(fragment("terminated", clip_rewards=1.5).rewards[:, 0], [1, 1.5, 1.5, 1, 1.5])
    algorithm = build("PPO", Counter, env_config={"end": "terminated"}, clip_rewards=True)
    assert algorithm.train()["episode_reward_mean"] == 6


def numbered(*numbers):
    return Transitions(*[np.array(numbers)] * 5)


def test_replay_draws_by_priority_and_weighs_against_it():
    buffer = Buffer(8, alpha=0.5, epsilon=1e-12, seed=[0])
    assert buffer.draw(1, 1) is None
    buffer.add(numbered(0, 1, 2), np.array([1.0, -4, 25]))
    draw = buffer.draw(800, beta=1)
    assert_allclose(np.bincount(draw.transitions.actions), [100, 200, 500], atol=1)
    assert_allclose(draw.weights, np.array([1, 0.5, 0.2])[draw.transitions.actions])


def test_a_late_priority_does_not_reach_the_transition_that_took_its_slot():
    buffer = Buffer(2, alpha=1, epsilon=1e-12, seed=[0])
    buffer.add(numbered(0, 1), np.ones(2))
    earlier = buffer.draw(2, 1)
    buffer.add(numbered(2), np.ones(1))
    buffer.update(earlier.serials, np.array([1000.0, 3]))
    draw = buffer.draw(400, 1)
    assert_allclose(np.bincount(draw.transitions.actions), [0, 300, 100], atol=1)
    assert_allclose(draw.serials, draw.transitions.actions)


def test_each_environment_explores_by_its_own_amount():
    config = ApexDQNConfig().env_runners(num_env_runners=4, num_envs_per_env_runner=2)
    levels = np.concatenate([noise_levels(config, worker, 0.4, 0) for worker in (1, 2, 3, 4)])
    assert_allclose(levels, 0.4 ** np.arange(1, 9))


def test_moments_of_parts_merge_into_those_of_the_whole():
    data = np.random.default_rng(0).normal(1000, [1, 50], (300, 2))
    moments = RunningMeanStd((2,))
    for part in np.split(data, [1, 40]):
        moments.merge(RunningMeanStd.of(part))
    assert_allclose([moments.mean, moments.deviation], [data.mean(0), data.std(0)], rtol=1e-6)


@pytest.mark.parametrize("name", ["IMPALA", "APPO"])
@pytest.mark.parametrize(("ratio", "weight", "reference"), [(0.25, 0.25, 2), (4, 1, 1)])
def test_an_older_policys_step_counts_by_its_clipped_ratio(name, ratio, weight, reference, build):
    """An episode of Aim has one step, so its advantage is its reward less its value."""
    algorithm = build(name, Aim, num_workers=0)
    policy, steps = algorithm._policy, algorithm.env_runner.sample(1)
    _, now, values = policy.assess(steps)
    batch = algorithm._corrected(policy, steps, now - np.log(ratio))
    errors = steps.rewards.ravel() - values[: len(now)]
    assert_allclose(batch.advantages, weight * errors, atol=1e-5)
    assert_allclose(batch.returns, values[: len(now)] + weight * errors, atol=1e-5)
    if name == "APPO":
        assert_allclose(np.exp(batch.log_probabilities - now), reference, rtol=1e-5)
