from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from raylite.rllib import _exploration
from raylite.rllib._replay import Buffer
from raylite.rllib._returns import Transitions
from raylite.rllib.algorithms import Algorithm, _apex
from raylite.rllib.algorithms.dqn import ApexDQNConfig, DQNConfig
from raylite.rllib.algorithms.sac import SACConfig
from raylite.rllib.algorithms.td3 import TD3Config
from raylite.rllib.env.multi_agent_env import make_multi_agent
from raylite.rllib.policy import PolicySpec
from support.toy_envs import Aim, Corridor

NO_EPSILON = {"epsilon_timesteps": 2, "final_epsilon": 0.0}


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("SAC", Aim, {}),
        ("SAC", Corridor, {}),
        (
            "SAC",
            Aim,
            {"twin_q": False, "replay_buffer_config": {"type": "PrioritizedReplayBuffer"}},
        ),
        ("TD3", Aim, {}),
        ("DDPG", Aim, {"exploration_config": {"ou_base_scale": 0.5}, "l2_reg": 1e-6}),
        ("DQN", Corridor, {"num_atoms": 11, "v_min": 0, "v_max": 1, "hiddens": [16]}),
        ("DQN", Corridor, {"noisy": True, "exploration_config": NO_EPSILON}),
        ("DQN", Corridor, {"exploration_config": {"type": "SoftQ", "temperature": 0.5}}),
        ("DQN", Corridor, {"exploration_config": {"type": "ParameterNoise"}}),
        ("DQN", Corridor, {"compress_observations": True, "worker_side_prioritization": False}),
    ],
)
def test_it_learns_and_is_restored(name, env, settings, build, learn, tmp_path):
    algorithm = build(name, env, **settings)
    assert algorithm.evaluate(50)["episode_reward_mean"] < 0.6
    learn(algorithm, 0.85)
    restored = Algorithm.from_checkpoint(algorithm.save(tmp_path))
    played = [each.evaluate(5, seed=0)["hist_stats"] for each in (algorithm, restored)]
    restored.stop()
    assert played[0] == played[1]


def test_dqns_values_stay_within_what_can_be_earned_when_the_target_moves_often(build):
    settings = {"target_network_update_freq": 500, "training_intensity": 4, "num_workers": 0}
    algorithm = build("APEX", "CartPole-v1", timesteps_per_iteration=25_000, **settings)
    algorithm.train()
    assert algorithm.train()["learners"]["default_policy"]["mean_q"] < 200


@pytest.mark.parametrize(
    ("name", "env"), [("DQN", Corridor), ("APEX", Corridor), ("SAC", Aim), ("TD3", Aim)]
)
def test_separate_policies_learn_and_an_untrained_one_stays(name, env, build, start, tmp_path):
    if name == "APEX":
        start()
    algorithm = build(
        name,
        make_multi_agent(lambda config: env()),
        env_config={"num_agents": 3},
        policies={"0": None, "1": PolicySpec(config={"model": {"fcnet_hiddens": [32]}}), "2": None},
        policy_mapping_fn=lambda agent, episode: str(agent),
        policies_to_train=["0", "1"],
    )
    frozen = algorithm.get_weights()["2"]
    while min(map(algorithm.evaluate(20)["policy_reward_mean"].get, "01")) < 0.85:
        assert (result := algorithm.train())["timesteps_total"] < 100_000
    assert result["learners"].keys() == {"0", "1"}
    np.testing.assert_equal(algorithm.get_weights()["2"], frozen)
    restored = Algorithm.from_checkpoint(algorithm.save(tmp_path))
    restored.stop()
    np.testing.assert_equal(restored._arrays(), algorithm._arrays())


def test_sac_learns_from_workers(build, learn, start):
    start()
    learn(build("SAC", Aim, num_workers=2), 0.85)


def test_sac_repeats_exactly_for_one_seed(build):
    first, second = (build("SAC", Aim, learning_starts=0, training_intensity=8) for _ in "ab")
    assert first.train()["learners"] == second.train()["learners"] != {"default_policy": {}}


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_an_exported_policy_acts_as_the_algorithm_does(name, build, tmp_path):
    from raylite.rllib._standalone import Policy

    algorithm = build(name, Aim, learning_starts=0, training_intensity=8)
    algorithm.train()
    algorithm.export_policy_model(tmp_path)
    expected = algorithm.compute_single_action([3.0], explore=False)
    assert Policy(tmp_path / "policy.npz")([3.0]) == pytest.approx(expected, abs=1e-5)


def test_distributional_dqn_is_not_exported_as_if_its_logits_were_values(build, tmp_path):
    with pytest.raises(ValueError, match="from_checkpoint"):
        build("DQN", Corridor, num_atoms=5).export_policy_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "sizes"),
    [
        ("TD3", {"actor_hiddens": [3], "critic_hiddens": [5]}, {"actor": 10, "twin_critic": 21}),
        (
            "SAC",
            {"policy_model_config": {"hidden_layer_sizes": [3]}, "Q_model": {"fcnet_hiddens": [5]}},
            {"actor": 14, "critic": 21},
        ),
    ],
)
def test_the_actor_and_the_critics_have_their_own_sizes(name, settings, sizes, build):
    weights = build(name, Aim, **settings).get_weights()
    assert {part: weights[part].size for part in sizes} == sizes


def test_td3_moves_its_actor_at_every_second_update(build):
    algorithm = build("TD3", Aim, learning_starts=0, training_intensity=8)
    algorithm.train()
    optimizers = algorithm._learners["default_policy"].optimizers
    steps = {name: int(adam.state["steps"][0]) for name, adam in optimizers.items()}
    assert steps == {"actor": 16, "critic": 32, "twin_critic": 32}


def test_a_fragments_length_sets_how_often_it_learns_as_in_rllib(build):
    settings = {"train_batch_size": 32, "rollout_fragment_length": 4, "learning_starts": 0}
    result = build("DQN", Corridor, **settings).train()
    assert result["num_env_steps_trained"] == result["timesteps_total"] // 4 * 32


def test_the_target_moves_after_so_many_steps_sampled(build, monkeypatch):
    algorithm, moves = build("DQN", Corridor, learning_starts=0, target_network_update_freq=64), []
    learner = algorithm._learners["default_policy"]
    move = learner._move_target
    monkeypatch.setattr(learner, "_move_target", lambda: moves.append(move()))
    assert algorithm.train()["timesteps_total"] // 64 == len(moves)


def levels(config, steps):
    return _apex.noise_levels(config, 0, *_exploration.noise_at(config, config.epsilon, steps))


def test_exploration_config_schedules_epsilon():
    falling = {"epsilon_timesteps": 1000, "final_epsilon": 0.1}
    config = DQNConfig().exploration(exploration_config=falling)
    assert [levels(config, n)[-1] for n in (0, 500, 9000)] == pytest.approx([1, 0.55, 0.1])
    config.training(epsilon=0.3, exploration_config={"random_timesteps": 5})
    assert levels(config, 10)[-1] == 0.3
    apex = ApexDQNConfig().env_runners(num_env_runners=0)
    assert levels(apex, 0)[[0, -1]] == pytest.approx([0.4, 0.4**8])
    apex.exploration(exploration_config=falling)
    assert levels(apex, 9000)[[0, -1]] == pytest.approx([0.4, 0.1])


def test_ornstein_uhlenbeck_noise_has_its_deviation_and_its_memory():
    options = {"type": "OrnsteinUhlenbeckNoise", "ou_base_scale": 0.5, "ou_theta": 0.2}
    noise = _exploration.ActionNoise(TD3Config().exploration(exploration_config=options), 1)
    rng = np.random.default_rng(0)
    *_, before, after = (noise.draw(5000, rng)[:, 0] for _ in range(40))
    assert after.std() == pytest.approx(0.2 / (1 - 0.8**2) ** 0.5, rel=0.05)
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(0.8, abs=0.03)


def test_random_timesteps_keep_a_trained_policy_from_acting(build):
    settings = {"exploration_config": {"random_timesteps": 10**6}, "learning_starts": 0}
    algorithm = build("TD3", Aim, **settings)
    results = [algorithm.train() for _ in range(3)]
    assert results[-1]["episode_reward_mean"] < 0 < algorithm.evaluate(50)["episode_reward_mean"]


def test_the_type_of_a_buffer_decides_whether_it_has_priorities():
    uniform = {"type": "MultiAgentReplayBuffer", "prioritized_replay_alpha": 0.5}
    assert DQNConfig().training(replay_buffer_config=uniform).prioritized_replay_alpha == 0
    config = SACConfig().training(replay_buffer_config={"type": "PrioritizedEpisodeReplayBuffer"})
    assert config.prioritized_replay_alpha == 0.6
    assert SACConfig().training(prioritized_replay=True).prioritized_replay_alpha == 0.6
    chosen = DQNConfig().training(prioritized_replay_alpha=0.3, prioritized_replay=True)
    assert chosen.prioritized_replay_alpha == 0.3
    config.replay_buffer_config["capacity"] = 7
    config.training(replay_buffer_config=config.replay_buffer_config.update(alpha=0.5))
    assert (config.buffer_size, config.replay_buffer_config["alpha"]) == (7, 0.5)


@pytest.mark.parametrize("compresses", [False, True])
@pytest.mark.parametrize("alpha", [0, 0.6])
def test_a_buffer_grows_and_keeps_the_latest(alpha, compresses):
    buffer = Buffer(50, alpha, 1e-6, [0], compresses)
    for start in range(0, 70, 7):
        serials = np.arange(start, start + 7)
        seen = np.stack([serials, 0 * serials], 1).astype(np.uint8)
        buffer.add(Transitions(seen, serials, serials, serials, seen + 1), None)
        drawn = buffer.draw(2000, 0.4)
        assert set(drawn.serials) == set(range(max(0, start - 43), start + 7))
        assert (drawn.transitions.successors[:, 0] == drawn.serials + 1).all()


class TwoOfMany(gymnasium.Env):
    """Only the last two actions are allowed, and the last pays."""

    observation_space, action_space = Dict({"action_mask": Box(0, 1, (20,))}), Discrete(20)

    def reset(self, *, seed=None, options=None):
        return {"action_mask": np.arange(20) >= 18}, {}

    def step(self, action):
        return self.reset()[0], float(action == 19), True, False, {}


def test_sac_aims_at_an_entropy_that_the_mask_allows(build):
    algorithm = build("SAC", TwoOfMany, learning_starts=100, lr=0.02, training_intensity=32)
    algorithm.train()
    learnt = algorithm.train()["learners"]["default_policy"]
    assert learnt["entropy"] == pytest.approx(0.5 * np.log(2), abs=0.1)
    assert learnt["alpha_value"] < 1


@pytest.mark.parametrize("logits", [(12, 20), (-20, -12)])
def test_sacs_greedy_action_has_the_greatest_allowed_logit(logits, build, tmp_path):
    algorithm, seen = build("SAC", TwoOfMany), TwoOfMany().reset()[0]
    algorithm._policy.actor.layers[-1][18:, -1] = logits
    algorithm.export_policy_model(tmp_path)
    module = {"__file__": str(tmp_path / "policy.py")}
    exec(Path(module["__file__"]).read_text(), module)
    assert algorithm.compute_single_action(seen, explore=False) == module["Policy"]()(seen) == 19


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_a_tanh_spans_the_box_whatever_normalize_actions_says(name, build):
    algorithm = build(name, Aim, normalize_actions=False)
    algorithm._policy.actor.layers[-1][0, -1] = 20
    assert algorithm.compute_single_action([3], explore=False) == 7
