import random

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose, assert_array_equal

from raylite.rllib._cli import main
from support.toy_envs import Aim, Corridor, Counter


class Noisy(gymnasium.Env):
    """It draws from every generator but its own."""

    def __init__(self, config):
        self.observation_space, self.action_space = Box(0, 1, (1,)), Discrete(2)
        self.bonus = random.random() + np.random.random()

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        reward = self.bonus + random.random() + np.random.normal() + self.action_space.sample()
        return self.observation_space.sample(), reward, True, False, {}


class Endless(gymnasium.Env):
    """Only the less likely action ends an episode."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), -1, action == 1, False, {}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_seed_reaches_the_global_generators_and_spares_the_programs(workers, build, start):
    def run(seed):
        algorithm = build("PPO", Noisy, seed=seed, num_workers=workers, train_batch_size=64)
        results = algorithm.train(), algorithm.evaluate(3), algorithm.train()
        return [result["episode_reward_mean"] for result in results]

    if workers:
        start()
    first = run(1)
    np.random.seed(5)
    before = random.getstate()
    assert run(1) == first
    assert (random.getstate(), np.random.random()) == (before, np.random.RandomState(5).rand())
    assert not {*run(2)} & {*first}


def test_evaluation_cuts_an_episode_that_would_not_end(build, capsys):
    result = build("PPO", Endless).evaluate(2)
    assert (result["num_episodes_cut"], result["episode_reward_mean"]) == (2, -10_000)
    assert "Set horizon" in capsys.readouterr().err
    result = build("PPO", Endless, evaluation_sample_timeout_s=1e-9).evaluate(100)
    assert result["num_episodes_cut"] == result["episodes_this_iter"] < 100


class Short(Endless):
    def step(self, action):
        return np.zeros(1), 0, True, False, {}


@pytest.mark.parametrize("changes", [{"explore": True}, {"horizon": 30}, {"env": Short}])
def test_evaluation_has_its_own_settings(changes, build):
    settings = {"evaluation_interval": 1, "evaluation_config": changes, "train_batch_size": 64}
    result = build("PPO", Endless, lr=0, **settings).train()["evaluation"]
    assert result["num_episodes_cut"] == 0 and result["episode_len_mean"] <= 30


def test_evaluation_has_its_own_env_config_and_refuses_another_model(build):
    settings = {"env_config": {"end": "never"}, "horizon": 5, "train_batch_size": 64}
    algorithm = build(
        "PPO", Counter, evaluation_config={"env_config": {"end": "terminated"}}, **settings
    )
    assert (algorithm.train()["episode_len_mean"], algorithm.evaluate()["episode_len_mean"]) == (
        5,
        3,
    )
    with pytest.raises(ValueError, match="evaluation_config cannot change model"):
        build("PPO", Corridor, evaluation_config={"model": {"fcnet_hiddens": [3]}})
    with pytest.raises(ValueError, match=r"In evaluation_config.*'explore'"):
        build("PPO", Corridor, evaluation_config={"explor": True})


@pytest.mark.parametrize(("workers", "counts"), [(0, [8]), (2, [0, 4, 4])])
def test_a_function_reaches_every_runners_environments(workers, counts, build, start):
    def shorten(env):
        env._max_episode_steps = 2

    if workers:
        start()
    algorithm = build("PPO", "CartPole-v1", num_workers=workers, num_epochs=1)
    assert algorithm.train()["episode_len_mean"] > 10
    group = algorithm.env_runner_group
    assert list(map(len, group.foreach_env(shorten))) == counts
    assert group.foreach_env_runner(lambda runner: runner.worker_index) == list(range(workers + 1))
    assert algorithm.train()["episode_len_mean"] == 2
    found = group.foreach_env_runner(
        lambda r: r.env.get_attr("gravity"), local_env_runner=not workers
    )
    assert sum(found, ()) == (9.8,) * 8
    with pytest.raises(ZeroDivisionError):
        group.foreach_env_runner(lambda runner: 1 / (runner.worker_index - workers))


def test_a_vectorised_environment_yields_only_real_steps(build):
    runner = build("PPO", "CartPole-v1").env_runner
    assert runner._vector is not None
    rollouts = [
        runner.run(lambda _: runner.sample(7), runner.policy.get_state()) for _ in range(20)
    ]
    reference = gymnasium.make("CartPole-v1").unwrapped
    for steps in (rollout.output for rollout in rollouts):
        assert 56 <= steps.rewards.size < 64 and (steps.rewards == 1).all()
        for at, action in enumerate(steps.actions):
            reference.reset()
            reference.state = steps.observations[at]
            seen, _, has_fallen, *_ = reference.step(int(action))
            assert_allclose(steps.observations[steps.successors[at, 0]], seen, atol=1e-5)
            assert steps.terminated[at, 0] == has_fallen
            assert steps.ended[at, 0] or (
                steps.observations[at + 1] == pytest.approx(seen, abs=1e-5)
            )
    episodes = [episode for rollout in rollouts for episode in rollout.episodes]
    assert len(episodes) == sum(rollout.output.terminated.sum() for rollout in rollouts) > 20
    assert all(episode.reward == episode.length for episode in episodes)
    counted = sum(episode.length for episode in episodes) + runner._sampler._lengths.sum()
    assert counted == sum(rollout.steps for rollout in rollouts)


def test_complete_episodes_are_not_cut_by_a_fragments_end(build):
    settings = {"batch_mode": "complete_episodes", "num_envs_per_worker": 2}
    steps = build("PPO", Counter, env_config={"end": "terminated"}, **settings).env_runner.sample(4)
    assert_array_equal(steps.rewards[:, 0], [1, 2, 3] * 4)
    assert_array_equal(steps.terminated, steps.ended)


def test_waiting_for_the_end_of_a_long_episode_is_not_silent(build, capsys, monkeypatch):
    monkeypatch.setattr("raylite.rllib._agent_sampler._LONG_EPISODE", 50)
    settings = {"batch_mode": "complete_episodes", "horizon": 60, "num_envs_per_worker": 1}
    build("PPO", Counter, env_config={"end": "never"}, **settings).env_runner.sample(4)
    assert "waits for its end" in capsys.readouterr().err


def test_a_soft_horizon_counts_an_episode_and_resets_nothing(build):
    settings = {"horizon": 2, "soft_horizon": True, "num_envs_per_worker": 1}
    steps = build("PPO", Counter, env_config={"end": "never"}, **settings).env_runner.sample(4)
    assert (steps.rewards[:, 0].tolist(), steps.ended[:, 0].tolist()) == (
        [1, 2, 3, 4],
        [0, 1, 0, 1],
    )


def test_a_failed_environment_is_replaced_if_asked_for(build, learn, capsys):
    class Frail(Corridor):
        uses, most = 0, 100

        def step(self, action):
            self.uses += 1
            assert self.uses < self.most, "Worn out."
            return super().step(action)

    learn(build("PPO", Frail, restart_failed_sub_environments=True), 1)
    assert capsys.readouterr().err.count("is being replaced: Worn out.") == 1
    Frail.most = 0
    with pytest.raises(AssertionError, match="Worn out"):
        build("PPO", Frail, restart_failed_sub_environments=True).train()


@pytest.mark.parametrize(("clips", "expected"), [(False, 0), (True, 1)])
def test_actions_need_not_be_normalised(clips, expected, build):
    algorithm = build("PPO", Aim, normalize_actions=False, clip_actions=clips)
    assert_allclose(algorithm.compute_single_action([0.0], explore=False), expected)


def test_the_kl_penalty_holds_the_policy_back_and_adapts(build):
    def train(**settings):
        sizes = {
            "train_batch_size": 512,
            "clip_param": 10,
            "lr": 0.01,
            "timesteps_per_iteration": 0,
        }
        algorithm = build("PPO", Aim, **sizes, **settings)
        return [algorithm.train()["learners"]["default_policy"] for _ in range(2)]

    free, held = train(kl_coeff=5, use_kl_loss=False), train(kl_coeff=5, kl_target=1)
    assert held[0]["mean_kl_loss"] < free[0]["mean_kl_loss"] / 4
    assert [each["cur_kl_coeff"] for each in free + held] == [0, 0, 5, 2.5]
    assert train(use_kl_loss=True, kl_target=1e-6)[1]["cur_kl_coeff"] == pytest.approx(0.3)


def test_impala_keeps_batches_and_weights_for_as_long_as_it_is_told(build):
    settings = {"num_workers": 0, "timesteps_per_iteration": 0, "num_epochs": 2, "lr": 0.01}
    algorithm = build("IMPALA", Aim, minibatch_buffer_size=3, broadcast_interval=5, **settings)
    first, updates, is_stale = algorithm.get_weights()["model"], [], []
    for _ in range(6):
        algorithm.train()
        updates.append(int(algorithm._arrays()["adam/steps"][0]))
        is_stale.append((algorithm.env_runner.policy.get_state()["model"] == first).all())
    assert (updates, is_stale) == ([0, 0, 4, 5, 6, 10], [True] * 5 + [False])


def test_a_later_env_config_adds_to_that_of_training(build, tmp_path, capsys):
    own = {"size": 1, "goal": {"x": 2, "y": 3}}
    changes = {"env_config": {"goal": {"y": 4}}}
    algorithm = build("PPO", Corridor, env_config=own, evaluation_config=changes)
    seen = algorithm.eval_env_runner_group.foreach_env(lambda env: env.config)[0][0]
    config = algorithm.config.copy().environment(**changes)
    assert seen == config.env_config == {"size": 1, "goal": {"x": 2, "y": 4}}
    assert algorithm.config.env_config["goal"] == {"x": 2, "y": 3}
    assert config.environment(Aim, env_config={}).env_config == {}

    build("PPO", Counter, env_config={"end": "truncated"}).save(tmp_path)
    main(["evaluate", str(tmp_path), "--config={env_config: {render_mode: human}}"])
    assert "mean return 6.0" in capsys.readouterr().out


def test_evaluation_has_its_own_noise_and_seed(build):
    def played(seed, /, **changes):
        algorithm = build("DQN", "CartPole-v1", seed=seed, evaluation_config=changes)
        algorithm.set_weights(build("DQN", "CartPole-v1").get_weights())
        return algorithm.evaluate(20)["hist_stats"]

    assert played(0) == played(0, explore=True, epsilon=0) != played(0, explore=True)
    assert played(0) == played(1, seed=0) != played(1)


def test_a_reward_may_be_an_array_of_one_and_an_old_reset_is_explained(build):
    step = {"step": lambda self, action: (self.target, np.ones(1), True, False, {})}
    returns = []
    algorithm = build(
        "PPO",
        type("E", (Aim,), step),
        on_episode_end=lambda episode: returns.append(episode.get_return()),
    )
    assert algorithm.evaluate(2)["hist_stats"]["episode_reward"] == returns == [1, 1]
    with pytest.raises(TypeError, match=r"write reset\(self, \*, seed=None"):
        build("PPO", type("E", (Aim,), {"reset": lambda self: [3]})).train()
