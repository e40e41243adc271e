import numpy as np
import pytest

from raylite.rllib.agents.ddpg import ApexDDPGAgent
from raylite.rllib.algorithms.ppo import PPOConfig
from support.toy_envs import Aim, Corridor, Nested


@pytest.mark.parametrize(
    ("name", "env"),
    [
        *[(name, Corridor) for name in ("PPO", "A2C", "A3C", "IMPALA", "APPO", "DQN", "APEX")],
        *[(name, Aim) for name in ("PPO", "A3C", "DDPG", "APEX_DDPG")],
        ("PPO", Nested),
    ],
)
def test_it_learns(name, env, build, learn, start):
    if name.startswith(("A", "IMPALA")):
        start()
    algorithm = build(name, env)
    assert algorithm.evaluate(50)["episode_reward_mean"] < 0.6
    learn(algorithm, 0.85, steps=100_000)


@pytest.mark.parametrize("name", ["A2C", "IMPALA", "APPO"])
def test_the_other_policy_gradients_learn_continuous_actions(name, build, learn):
    settings = {"num_workers": 0, "lr": 0.005, "timesteps_per_iteration": 2000}
    learn(build(name, Aim, **settings), 0.85, steps=100_000)


def test_default_ppo_balances_the_pole(build):
    algorithm = build("PPO", "CartPole-v1", min_sample_timesteps_per_iteration=4000)
    while algorithm.train()["timesteps_total"] < 100_000:
        if algorithm.evaluate(4)["episode_reward_mean"] >= 475:
            return
    pytest.fail("The pole still falls.")


@pytest.mark.parametrize("workers", [0, 2])
def test_ppo_repeats_exactly_for_one_seed(workers, build, start):
    def run(seed, is_disturbed=False):
        algorithm = build("PPO", Aim, seed=seed, num_workers=workers, num_epochs=2)
        algorithm.train()
        if is_disturbed:
            algorithm.evaluate(3)
            algorithm.compute_single_action([3.0])
        return algorithm.train()["episode_reward_mean"], algorithm.get_weights()["model"].tobytes()

    if workers:
        start()
    first = run(1)
    assert run(1, is_disturbed=True) == first
    assert run(2)[1] != first[1]


def test_results_have_the_older_keys_and_the_newer():
    algorithm = (
        PPOConfig()
        .environment(Corridor)
        .env_runners(num_envs_per_env_runner=4)
        .training(train_batch_size=200, lr=[[0, 0.01], [400, 0.0]], num_epochs=1)
        .reporting(min_sample_timesteps_per_iteration=0)
        .evaluation(evaluation_interval=2, evaluation_duration=7)
        .debugging(seed=0)
        .build()
    )
    first, second = algorithm.train(), algorithm.train()
    assert second["timesteps_total"] == second["num_env_steps_sampled_lifetime"] == 400
    assert second["episodes_total"] == first["episodes_this_iter"] + second["episodes_this_iter"]
    assert 0 < second["episode_reward_mean"] == second["env_runners"]["episode_return_mean"] < 1
    assert second["learners"]["default_policy"]["cur_lr"] == pytest.approx(0.005)
    assert "evaluation" not in first
    assert second["evaluation"]["env_runners"]["num_episodes"] == 7


def test_the_learner_keeps_to_its_training_intensity(start):
    start()
    config = {"num_workers": 3, "learning_starts": 0, "training_intensity": 4}
    agent = ApexDDPGAgent(config=config, env=Aim)
    result = agent.train()
    agent.stop()
    assert 0 <= 4 * result["timesteps_total"] - result["num_env_steps_trained"] <= 8 * 128


def test_divergence_is_an_error_that_spares_the_weights(build):
    algorithm = build("PPO", Aim, lr=1e6)
    with np.errstate(all="ignore"), pytest.raises(FloatingPointError, match="Lower lr"):
        algorithm.train()
    assert np.isfinite(algorithm.get_weights()["model"]).all()
