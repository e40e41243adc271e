import re
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Text

from raylite import tune
from raylite._base import validators
from raylite.rllib import _envs
from raylite.rllib.algorithms.algorithm_config import _table
from raylite.rllib.algorithms.dqn import DQNConfig
from raylite.rllib.algorithms.ppo import PPOConfig
from raylite.rllib.algorithms.registry import ALGORITHMS, get_algorithm_class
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
        ({"model": {"use_attention": True}}, "stack recent observations"),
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


def test_all_mistakes_are_named_at_once_and_nothing_is_set():
    config = DQNConfig()
    with pytest.raises(ValueError, match="There are 5 mistakes") as caught:
        config.training(
            lr=0.5,
            gama=1,
            clip_param=0.1,
            model={"dim": 0, "use_attention": True},
            exploration_config={"final_epsilon": 2},
        )
    words = ["mean 'gamma'?", "other algorithms (APPO, PPO)", "'dim'", "use_attention", "epsilon"]
    assert [word for word in words if word not in str(caught.value)] == []
    assert config.lr == 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"num_atoms": 51},
        {"input": "/recorded"},
        {"learner_connector": print},
        {"opt_type": {"grid_search": ["adam", "rmsprop"]}},
        {"exploration_config": {"type": "Curiosity"}},
        {"env_to_module_connector": lambda env: env.observation_space},
    ],
)
def test_a_real_setting_is_not_taken_for_a_typo(settings):
    with pytest.raises(ValueError, match=r"does not support|other algorithms \(APEX"):
        PPOConfig().training(**settings)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_setting_is_dropped_in_silence(name, monkeypatch):
    config, silent = get_algorithm_class(name).get_default_config(), []
    for setting in [name for name in _table(type(config), "_RULES") if name not in config]:
        monkeypatch.setattr(validators, "_warned", set())
        with warnings.catch_warnings(), suppress(TypeError, ValueError, UserWarning):
            warnings.simplefilter("error")
            config.training(**{setting: 77})
            silent.append(setting)
    assert silent == []


def test_a_search_over_a_setting_that_stands_for_others_reaches_the_trials():
    grid = {"grid_search": [{"capacity": 10}, {"capacity": 20}]}
    space = DQNConfig().training(replay_buffer_config=grid).to_dict()
    assert space["replay_buffer_config"] == grid
    assert (
        DQNConfig.from_dict({**space, "replay_buffer_config": {"capacity": 20}}).buffer_size == 20
    )


def test_a_schedule_wins_over_the_constant_beside_it():
    schedule = [[0, 0.1], [10, 0.0]]
    assert PPOConfig().training(lr_schedule=schedule, lr=0.5).lr == schedule


def test_the_manual_names_every_setting():
    page = (Path(__file__).parents[2] / "docs/rllib-settings.md").read_text("utf-8")
    configs = [get_algorithm_class(name).get_default_config() for name in ALGORITHMS]
    names = {name for config in configs for name in [*config.keys(), *config.model]}
    assert [n for n in names if f"`{n}`" not in page and not n.startswith("callbacks_")] == []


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


@pytest.mark.parametrize("name", ["PPO", "A3C", "DQN"])
def test_a_change_to_a_built_algorithm_is_followed_or_undone(name, build, tmp_path):
    early = {"learning_starts": 0} if name == "DQN" else {}
    algorithm = build(name, "CartPole-v1", num_workers=0, **early)
    algorithm.config.training(lr=0.0, gamma=0.5, evaluation_duration=3)
    algorithm.config.model["fcnet_hiddens"] = [3]
    with pytest.raises(ValueError, match=r"gamma, model cannot change.*can change: lr"):
        algorithm.train()
    assert (algorithm.config.gamma, algorithm.config.model["fcnet_hiddens"]) == (0.99, [64, 64])
    before = algorithm._policy.actor.get_weights()
    algorithm.train()
    assert (algorithm._policy.actor.get_weights() == before).all()
    assert algorithm.evaluate()["episodes_this_iter"] == 3
    assert algorithm.from_checkpoint(algorithm.save(tmp_path)).config.lr == 0


def test_a_hook_that_would_never_be_called_is_refused():
    with pytest.raises(ValueError, match=r"Mine\.training_step\(\)"):
        type("Mine", (PPOConfig.algo_class,), {"training_step": print})({"env": "CartPole-v1"})
    with pytest.raises(ValueError, match=r"Mine\.get_default_learner_class\(\)"):
        type("Mine", (PPOConfig,), {"get_default_learner_class": print})().build("CartPole-v1")


def test_spellings_from_tutorials_set_the_model():
    assert PPOConfig().training(multiagent=None).policies is None
    model = PPOConfig().training(vf_share_layers=True, model={"head_fcnet_activation": None}).model
    assert (model["vf_share_layers"], model["post_fcnet_activation"]) == (True, "linear")
