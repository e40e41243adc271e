from contextlib import ExitStack

import pytest

from raylite.rllib import _notices
from raylite.rllib.algorithms.registry import get_algorithm_class

_QUICK = {"seed": 0, "min_sample_timesteps_per_iteration": 500}


@pytest.fixture(autouse=True)
def notices_are_new(monkeypatch):
    monkeypatch.setattr(_notices, "_given", set())


@pytest.fixture
def build(start):
    """`build(name, env, **settings)` makes an algorithm, which stops before the session does."""
    with ExitStack() as cleanup:

        def build(name, env, **settings):
            algorithm = get_algorithm_class(name)({**_QUICK, **settings}, env)
            cleanup.callback(algorithm.stop)
            return algorithm

        yield build


@pytest.fixture
def learn():
    """Trains until the greedy policy earns this, and fails if that takes too many steps."""

    def learn(algorithm, goal, steps=40_000):
        while True:
            result = algorithm.train()
            if (earned := algorithm.evaluate(50)["episode_reward_mean"]) >= goal:
                return result
            assert result["timesteps_total"] < steps, f"It earns only {earned}."

    return learn
