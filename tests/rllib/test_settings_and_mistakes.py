import re

import numpy as np
import pytest
from gymnasium.spaces import Text

from raylite import tune
from raylite.rllib import _envs
from raylite.rllib.algorithms.dqn import DQNConfig
from raylite.rllib.algorithms.ppo import PPOConfig
from support.toy_envs import Aim, Corridor


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_wokers": 2}, "Did you mean 'num_workers'?"),
        ({"model": {"fcnet_hidens": [8]}}, "Did you mean 'fcnet_hiddens'?"),
        ({"fcnet_hiddens": [8]}, "a setting of the model"),
        ({"n_step": 3}, "belongs to other algorithms"),
        ({"gamma": 1.5}, "gamma must be from 0 to 1, not 1.5"),
        ({"lr": "0.1"}, "lr must be a number"),
        ({"lr": [0.1, 0.2]}, "use grid_search"),
        ({"num_workers": -1}, "num_workers must be 0 or more"),
        ({"model": {"use_attention": True}}, "Stack recent observations"),
        ({"env": Corridor()}, "Each worker makes its own"),
        ({"env": "Cartpole-v1"}, "Did you mean 'CartPole-v1'?"),
        ({"env": None}, "No environment is set"),
        ({"lr": tune.uniform(0, 1)}, "lr is a search space"),
        ({"model": {"custom_model": "absent"}}, "register_custom_model"),
    ],
)
def test_a_bad_setting_names_its_remedy(settings, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        PPOConfig().environment(Corridor).update_from_dict(settings).build()


def test_older_spellings_set_the_same_settings():
    config = DQNConfig().rollouts(num_rollout_workers=3)
    config.training(replay_buffer_config={"capacity": 1e4}, model={"fcnet_hiddens": [8]})
    assert config.num_env_runners == config["num_workers"] == 3
    assert config.buffer_size == 10_000
    assert config.model["fcnet_activation"] == "relu"
    assert DQNConfig.from_dict(config.to_dict()).to_dict() == config.to_dict()
    assert DQNConfig().model["fcnet_hiddens"] == [64, 64]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"step": lambda env, _: (env.see(), 0, False, {})}, "terminated, truncated, info"),
        ({"reset": lambda env, **_: np.zeros(2)}, "must return (observation, info)"),
        ({"step": lambda env, _: (env.see(), np.nan, 0, 0, {})}, "a reward that is NaN"),
        ({"see": lambda env: np.zeros(3)}, "the shape (2,), not (3,)"),
        ({"action_space": Text(2)}, "ActionWrapper"),
    ],
)
def test_a_faulty_environment_is_told_what_is_wrong(members, words, build):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        build("PPO", type("Faulty", (Corridor,), members)).train()


@pytest.mark.parametrize(("name", "env"), [("DQN", Aim), ("APEX_DDPG", Corridor)])
def test_an_algorithm_refuses_actions_that_it_cannot_learn(name, env, build):
    with pytest.raises(ValueError, match="or PPO"):
        build(name, env)


def test_acting_on_what_reset_returns_is_explained(build):
    with pytest.raises(ValueError, match=r"reset\(\) returns"):
        build("PPO", Corridor).compute_single_action(Corridor().reset())


def test_a_retired_id_maps_to_todays_with_one_notice(build, capsys):
    envs = [build("PPO", "Pendulum-v0").make_env() for _ in range(2)]
    assert envs[1].spec.id == "Pendulum-v1"
    assert capsys.readouterr().err == "rllib: Pendulum-v0 is retired, so this uses Pendulum-v1.\n"


def test_atari_names_the_extras_that_it_needs(monkeypatch):
    monkeypatch.setattr(_envs, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="`atari` extra"):
        _envs.find("PongDeterministic-v4")
