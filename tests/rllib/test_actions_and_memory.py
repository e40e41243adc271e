"""Actions of several parts, action masks, and recurrent policies."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_allclose

from raylite.rllib.algorithms import Algorithm
from support.toy_envs import Bars, Counter

LSTM = {"use_lstm": True, "lstm_cell_size": 16, "fcnet_hiddens": [16], "max_seq_len": 6}


class Parts(gymnasium.Env):
    """Each part of the action pays a quarter if it matches the cue."""

    observation_space = Discrete(2)
    action_space = Tuple(
        [
            Box(2, 4, (1,)),
            MultiDiscrete([2, 3], start=[5, 0]),
            Dict({"switch": MultiBinary(2), "dial": Discrete(3, start=-1)}),
        ]
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        assert self.action_space.contains(action)
        (lever, pair, panel), cue = action, self.cue
        right = [(lever[0] > 3) == cue, list(pair) == [5 + cue, 2 * cue], panel["dial"] == -cue]
        return cue, np.mean([*right, list(panel["switch"]) == [cue, 1 - cue]]), True, False, {}


class Masked(gymnasium.Env):
    """Higher actions pay more, and the highest that is allowed pays 1."""

    observation_space = Dict({"a": Box(0, 1, (1,)), "action_mask": MultiBinary(4)})
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = self.np_random.permutation([1, 1, 0, 0])
        return {"a": np.ones(1), "action_mask": self.mask}, {}

    def step(self, action):
        assert self.mask[action]
        reward = not self.mask[action + 1 :].any()
        return {"a": np.ones(1), "action_mask": np.zeros(4)}, reward, True, False, {}


class Recall(gymnasium.Env):
    """The third action must repeat the first observation."""

    observation_space, action_space = Discrete(3), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.steps += 1
        return 2, float(self.steps == 3 and action == self.cue), self.steps == 3, False, {}


def exported(algorithm, folder):
    algorithm.export_policy_model(folder)
    module = {"__file__": str(folder / "policy.py")}
    exec(Path(module["__file__"]).read_text(), module)
    return module["Policy"]()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Parts, {}),
        (Parts, {"model": {"free_log_std": False}}),
        (Masked, {}),
        (Masked, {"observation_filter": "MeanStdFilter"}),
    ],
)
def test_it_learns_and_the_export_acts_alike(env, settings, build, learn, tmp_path):
    algorithm = build("PPO", env, train_batch_size=512, **settings)
    assert algorithm.evaluate(50)["episode_reward_mean"] < 0.9
    learn(algorithm, 1)
    policy, game = exported(algorithm, tmp_path), env()
    for seed in range(8):
        assert game.step(policy(game.reset(seed=seed)[0]))[1] == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {"train_batch_size": 512}),
        ("PPO", {"train_batch_size": 512, "batch_mode": "complete_episodes"}),
        ("A3C", {"num_workers": 0}),
        ("IMPALA", {"num_workers": 0}),
    ],
)
def test_an_lstm_remembers(name, settings, build, learn, tmp_path):
    algorithm = build(name, Recall, model=LSTM, lr=0.01, **settings)
    learn(algorithm, 1)
    restored = Algorithm.from_checkpoint(algorithm.save(tmp_path))
    for cue in (0, 1):
        state = restored.get_policy().get_initial_state()
        for seen in (cue, 2, 2):
            action, state, _ = restored.compute_single_action(seen, state, explore=False)
        assert action == cue
    with pytest.raises(ValueError, match="get_initial_state"):
        restored.compute_single_action(0)


@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
def test_acting_by_hand_leaves_the_memory_that_sampling_does(batch_mode, build):
    model = {**LSTM, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
    settings = {"explore": False, "num_envs_per_worker": 1, "horizon": 4, "batch_mode": batch_mode}
    algorithm = build("PPO", "Pendulum-v1", model=model, **settings)
    runner = algorithm.env_runner
    steps = runner.run(lambda _: runner.sample(4), algorithm.get_weights()).output
    state, last = algorithm.get_policy().get_initial_state(), {}
    for at in range(4):
        action, state, _ = algorithm.compute_single_action(steps.observations[at], state, **last)
        last = {"prev_action": action, "prev_reward": steps.rewards[at, 0]}
        assert_allclose(np.ravel(state), steps.memory[steps.successors[at, 0], 3:], atol=1e-5)


@pytest.mark.parametrize("model", [{}, LSTM])
def test_images_are_learnt_with_numpy(model, build, learn):
    algorithm = build(
        "PPO", Bars, train_batch_size=512, minibatch_size=64, num_epochs=3, model=model
    )
    assert algorithm.evaluate(200)["episode_reward_mean"] < 0.7
    learn(algorithm, 0.9)


def test_a_callback_that_acts_leaves_the_memory_alone(build):
    def act(policies):
        policy = policies["default_policy"]
        policy.compute_single_action(np.ones(4), policy.get_initial_state())

    plain, watched = (
        build("PPO", "CartPole-v1", model=LSTM, **extra).env_runner.sample(5).memory
        for extra in ({}, {"on_episode_step": act})
    )
    assert plain.any()
    assert_allclose(watched, plain)


def test_any_zeros_begin_an_episode(build):
    algorithm = build("PPO", "CartPole-v1", model=LSTM)
    states = algorithm.get_policy().get_initial_state(), [np.zeros(256)] * 2
    assert_allclose(*(algorithm.compute_single_action(np.ones(4), each)[1] for each in states))


def test_memory_crosses_a_fragments_end_but_not_an_episodes(build):
    settings = {"env_config": {"end": "truncated"}, "num_envs_per_worker": 1}
    runner = build("PPO", Counter, model=LSTM, **settings).env_runner
    for steps in (runner.sample(2) for _ in range(4)):
        assert steps.memory.any(1).tolist() == (steps.observations[:, 0] > 0).tolist()
