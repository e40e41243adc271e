import json
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_array_equal

from raylite.rllib.algorithms import Algorithm
from raylite.rllib.core.rl_module import RLModuleSpec
from raylite.rllib.env import MultiAgentEnv, ParallelPettingZooEnv, PettingZooEnv
from raylite.rllib.env.multi_agent_env import make_multi_agent
from raylite.rllib.policy import PolicySpec, RandomPolicy
from support.toy_envs import Corridor

FIXTURE = Path(__file__).parents[1] / "fixtures/rllib-checkpoint-v2"
SEPARATE = {"policies": {"a", "b"}, "policy_mapping_fn": lambda agent, episode, **_: agent}


class Turns(MultiAgentEnv):
    """a, b, a, b, a move, and see the number of moves. Move n pays a n, and b 10 n."""

    possible_agents = ("a", "b")
    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, config):
        self.is_terminal = config.get("is_terminal", True)

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return {"a": [0]}, {}

    def step(self, actions):
        assert list(actions) == ["ab"[self.moves % 2]]
        self.moves += 1
        is_over, seen = self.moves == 5, {"ab"[self.moves % 2]: [self.moves]}
        ends = [{"__all__": is_over and self.is_terminal == each} for each in (True, False)]
        return seen, {"a": self.moves, "b": 10 * self.moves}, *ends, {}


class Relay(MultiAgentEnv):
    """a sees a colour and passes on a number, from which b must name the colour. Both earn 1."""

    observation_spaces = {"a": Discrete(2), "b": Box(-1, 1, (1,))}  # noqa: RUF012
    action_spaces = {"a": Box(-1, 1, (1,)), "b": Discrete(2)}  # noqa: RUF012

    def __init__(self, config=None):
        self.agents = self.possible_agents = ["a", "b"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colour = int(self.np_random.integers(2))
        return {"a": self.colour}, {}

    def step(self, actions):
        if "a" in actions:
            return {"b": actions["a"]}, {}, {"__all__": False}, {}, {}
        return (
            {},
            dict.fromkeys("ab", float(actions["b"] == self.colour)),
            {"__all__": True},
            {},
            {},
        )


class Nim(MultiAgentEnv):
    """Take 1, 2 or 3 of the stones. Whoever takes the last wins, and a can always."""

    possible_agents = ("a", "b")
    observation_space = Dict({"action_mask": Box(0, 1, (3,)), "stones": Discrete(12)})
    action_space = Discrete(3)

    def __init__(self, config=None): ...

    def show(self, agent):
        return {agent: {"action_mask": np.arange(3) < self.stones, "stones": self.stones}}

    def reset(self, *, seed=None, options=None):
        self.stones = 11
        return self.show("a"), {}

    def step(self, actions):
        ((agent, action),) = actions.items()
        self.stones -= action + 1
        assert self.stones >= 0
        other, has_won = "ab"[agent == "a"], self.stones == 0
        return self.show(other), {agent: has_won, other: -has_won}, {"__all__": has_won}, {}, {}


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_an_action_earns_what_comes_until_the_agents_next_turn(length, is_terminal, build):
    settings = {"env_config": {"is_terminal": is_terminal}, "num_envs_per_worker": 1, **SEPARATE}
    runner, steps = build("PPO", Turns, **settings).env_runner, {"a": [], "b": []}
    for _ in range(10 // length):
        for key, each in runner.sample_all(length).items():
            seen = each.observations[:, 0]
            columns = each.rewards, seen[each.successors], each.terminated
            steps[key] += zip(seen, *map(np.ravel, columns), strict=False)
            assert each.ended[-1]
    # Observation, reward, successor, true end. a is shown nothing at the end, so its last serves.
    assert steps["a"] == [(0, 3, 2, False), (2, 7, 4, False), (4, 5, 4, is_terminal)] * 2
    assert steps["b"] == [(1, 50, 3, False), (3, 90, 5, is_terminal)] * 2


def test_results_are_by_agent_and_by_policy(build):
    result = build("PPO", Turns, policies=["both"], train_batch_size=80).train()
    assert (result["episode_reward_mean"], result["episode_len_mean"]) == (165, 5)
    assert result["env_runners"]["agent_episode_returns_mean"] == {"a": 15, "b": 150}
    assert result["env_runners"]["module_episode_returns_mean"] == {"both": 165}
    assert (result["policy_reward_mean"], result["policy_reward_min"]) == (
        {"both": 82.5},
        {"both": 15},
    )
    assert list(result["learners"]) == ["both"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {"num_workers": 2}),
        (
            "PPO",
            {
                "model": {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 2},
                "train_batch_size": 512,
            },
        ),
        ("A3C", {"num_workers": 0}),
        ("APPO", {"num_workers": 0}),
    ],
)
def test_unlike_agents_learn_separate_policies(name, settings, build, learn, start):
    if settings.get("num_workers"):
        start()
    result = learn(build(name, Relay, **SEPARATE, **settings), 2, steps=100_000)
    assert result["learners"].keys() == {"a", "b"} and "vf_loss" in result["learners"]["b"]


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_agents_share_one_policy(name, build, learn):
    learn(build(name, make_multi_agent(Corridor), env_config={"num_agents": 3}), 3)


def test_self_play_learns_to_beat_random_play_with_legal_moves(build):
    algorithm = build(
        "PPO",
        Nim,
        policies={"main": None, "random": PolicySpec(RandomPolicy)},
        policy_mapping_fn=lambda agent: "main",
        evaluation_config={
            "policy_mapping_fn": lambda agent, _, worker: "random" if agent == "b" else "main"
        },
    )
    assert algorithm.evaluate(100)["policy_reward_min"]["main"] == -1
    while algorithm.evaluate(100)["policy_reward_min"] != {"main": 1, "random": -1}:
        assert algorithm.train()["timesteps_total"] < 60_000


def test_only_the_chosen_policies_learn_and_each_by_its_own_settings(build):
    own = PolicySpec(config={"lr": 0.01, "model": {"fcnet_hiddens": [3]}})
    settings = {**SEPARATE, "policies": {"a": own, "b": None}, "train_batch_size": 80}
    algorithm = build("PPO", Turns, policies_to_train=["a"], **settings)
    before, result, after = algorithm.get_weights(), algorithm.train(), algorithm.get_weights()
    assert [own["cur_lr"] for own in result["learners"].values()] == [pytest.approx(0.01)]
    assert len(after["a"]["model"]) == 24 and (before["a"]["model"] != after["a"]["model"]).any()
    for name, array in before["b"].items():
        assert_array_equal(after["b"][name], array)
    with pytest.raises(ValueError, match="do not fit"):
        algorithm.set_weights({"a": before["a"], "b": before["a"]})
    assert_array_equal(algorithm.get_policy("a").get_weights()["model"], after["a"]["model"])
    algorithm.set_weights({"a": before["a"]})
    assert_array_equal(algorithm.get_weights(["a"])["a"]["model"], before["a"]["model"])


def test_all_policies_are_restored_and_each_can_be_exported(build, tmp_path):
    trained = build("PPO", Relay, kl_coeff=0.3, **SEPARATE)
    trained.train()
    restored = Algorithm.from_checkpoint(trained.save(tmp_path))
    for name, array in trained._arrays().items():
        assert_array_equal(restored._arrays()[name], array)
    assert restored.evaluate(20, seed=1) == trained.evaluate(20, seed=1)
    assert Algorithm.from_checkpoint(tmp_path, policies_to_train=["b"]).train()[
        "learners"
    ].keys() == {"b"}
    trained.export_policy_model(tmp_path, policy_id="a")
    assert (
        json.loads(np.load(tmp_path / "policy.npz")["about"].tobytes())["actions"]["kind"] == "box"
    )
    with pytest.raises(KeyError, match=re.escape("['a', 'b']")):
        trained.compute_single_action(0)


def test_version_2_loads():
    """The fixture is PPO on Relay, with LSTMs. It must never change."""
    algorithm = Algorithm.from_checkpoint(FIXTURE, env=Relay, **SEPARATE)
    assert algorithm.evaluate(20)["episode_reward_min"] == 2
    assert algorithm.train()["episode_reward_mean"] > 1.5


@pytest.mark.parametrize(
    ("name", "env", "settings", "words"),
    [
        ("PPO", Turns, {"policies": {"a", "b"}}, "give a policy_mapping_fn"),
        ("PPO", Turns, {**SEPARATE, "policies": {"a", "c"}}, "gave 'b' for the agent 'b'"),
        ("PPO", Turns, {"policies_to_train": ["c"]}, "policies_to_train has ['c']"),
        ("PPO", Turns, {"policies": {"a": PolicySpec(dict)}}, "only None"),
        ("PPO", Turns, {"policies": {"a": PolicySpec(config={"horizon": 3})}}, "cannot differ"),
        ("PPO", Relay, {}, "Give each kind of agent its own policy"),
        ("PPO", Corridor, SEPARATE, "is not a MultiAgentEnv"),
        ("PPO", type("E", (Turns,), {"step": lambda *_: [{}] * 5}), {}, '"__all__"'),
        ("PPO", type("E", (Turns,), {"observation_space": Box(0, 1, (2,))}), {}, "the agent 'a'"),
    ],
)
def test_a_mistake_names_its_remedy(name, env, settings, words, build):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        build(name, env, **settings).train()


def test_pettingzoos_turn_based_games_pay_both_players(build):
    game = pytest.importorskip("pettingzoo.classic.tictactoe_v3")
    with pytest.raises(TypeError, match=r"Wrap it in .*\.PettingZooEnv"):
        build("PPO", lambda _: game.env())
    with pytest.raises(TypeError, match="Use PettingZooEnv"):
        ParallelPettingZooEnv(game.env())
    algorithm = build("PPO", lambda _: PettingZooEnv(game.env()), batch_mode="complete_episodes")
    (steps,) = algorithm.env_runner.sample_all(40).values()
    assert steps.rewards.sum() == 0 < steps.rewards.max()  # An illegal move would cost only one.
    assert_array_equal(steps.terminated, steps.ended)
    assert algorithm.train()["episode_reward_min"] == 0


def test_pettingzoos_parallel_games_learn(build):
    game = pytest.importorskip("pettingzoo.classic.rps_v2")
    algorithm = build(
        "PPO",
        lambda _: ParallelPettingZooEnv(game.parallel_env(max_cycles=5)),
        policies={"player_0", "player_1"},
        policy_mapping_fn=lambda agent, episode: agent,
        policies_to_train=["player_0"],
    )
    weights = algorithm.get_weights()["player_1"]
    weights["model"][:] = np.linspace(0, 9, len(weights["model"]))  # It always makes one move.
    algorithm.set_weights({"player_1": weights})
    while algorithm.evaluate(2)["policy_reward_mean"] != {"player_0": 5, "player_1": -5}:
        assert algorithm.train()["timesteps_total"] < 30_000


class PaidAtTheEnd(Turns):
    """a moves once and has finished. b moves twice, and then a is paid."""

    def step(self, actions):
        self.moves += 1
        ends = {"a": True, "__all__": self.moves == 3}
        return {"b": [self.moves]}, {"a": 7 * ends["__all__"]}, ends, {}, {}


@pytest.mark.parametrize("length", [1, 2, 3])
def test_an_agent_that_has_finished_learns_from_a_later_reward(length, build):
    runner = build("PPO", PaidAtTheEnd, num_envs_per_worker=1, **SEPARATE).env_runner
    fragments = [runner.sample_all(3), *(runner.sample_all(length) for _ in range(6 // length))]
    assert [r for each in fragments if "a" in each for r in each["a"].rewards.ravel()] == [7] * 3


def test_the_first_late_reward_is_not_lost_at_a_fragments_border(build):
    runner = build("PPO", PaidAtTheEnd, num_envs_per_worker=1, **SEPARATE).env_runner
    fragments = [runner.sample_all(1) for _ in range(3)]
    assert [r for each in fragments if "a" in each for r in each["a"].rewards.ravel()] == [7]


def test_a_policys_setting_that_stands_for_others_is_not_dropped(build):
    def built(name, **own):
        return build(
            name, Turns, **{**SEPARATE, "policies": {"a": (None, None, None, own), "b": None}}
        )

    spec = RLModuleSpec(model_config={"fcnet_hiddens": [3]})
    assert len(built("PPO", lr=0.1, rl_module_spec=spec).get_weights()["a"]["model"]) == 24
    with pytest.raises(ValueError, match="buffer_size cannot differ"):
        built("DQN", lr=0.1, replay_buffer_config={"capacity": 9})


def test_a_set_of_agents_has_one_order():
    env = type("Many", (MultiAgentEnv,), {"_agent_ids": {*"abcdefghij"}})()
    assert env.agents == env.possible_agents == [*"abcdefghij"]
