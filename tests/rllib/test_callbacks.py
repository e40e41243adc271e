import numpy as np
import pytest

from raylite.rllib.algorithms import Algorithm
from raylite.rllib.algorithms.callbacks import DefaultCallbacks, make_multi_callbacks
from raylite.rllib.algorithms.ppo import PPOConfig
from raylite.rllib.env.multi_agent_env import make_multi_agent
from raylite.rllib.utils.metrics.metrics_logger import MetricsLogger
from support.toy_envs import Aim, Corridor, Counter, Nested


class Older(DefaultCallbacks):
    def on_episode_start(self, *, worker, base_env, policies, episode, env_index, **kwargs):
        episode.user_data["seen"] = []
        assert base_env.get_sub_environments()[env_index].count == 0

    def on_episode_step(self, *, episode):
        episode.user_data["seen"].append(episode.last_observation_for()[0])

    def on_episode_end(self, *, episode, env_index, **kwargs):
        episode.custom_metrics["copy"] = env_index
        episode.hist_data["seen"] = episode.user_data["seen"]


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_the_older_custom_metrics_have_a_mean_min_and_max(name, build):
    settings = {"env_config": {"end": "terminated"}, "num_envs_per_worker": 4}
    result = build(name, Counter, callbacks=make_multi_callbacks([Older]), **settings).train()
    assert result["custom_metrics"] == {"copy_mean": 1.5, "copy_min": 0, "copy_max": 3}
    assert result["hist_stats"]["seen"] == [1, 2, 3] * 100


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_an_episode_holds_all_its_steps_and_samples_hold_each_once(end, build):
    ended, lengths = [], []
    result = build(
        "PPO",
        Counter,
        env_config={"end": end},
        on_episode_end=lambda episode: ended.append(episode),
        on_sample_end=lambda samples: lengths.extend(map(len, samples)),
    ).train()
    episode = ended[-1]
    assert np.ravel(episode.get_observations()).tolist() == [0, 1, 2, 3]
    assert (episode.get_rewards([0, -1]), episode.get_return(), len(episode)) == ([1, 3], 6, 3)
    assert (episode.is_terminated, episode.is_truncated) == (
        end == "terminated",
        end != "terminated",
    )
    assert (len(ended), sum(lengths)) == (result["episodes_total"], result["timesteps_total"])


def test_an_episode_of_several_agents_has_each_ones_steps(build):
    started, ended = {}, []
    build(
        "PPO",
        make_multi_agent(Counter),
        env_config={"num_agents": 2, "end": "terminated"},
        policies={"0", "1"},
        policy_mapping_fn=lambda agent, episode: str(agent),
        on_episode_start=lambda episode: started.update({episode.id_: episode.module_for(1)}),
        on_episode_end=lambda episode: ended.append(episode),
    ).train()
    episode = ended[-1]
    assert started[episode.id_] == "1"
    assert (episode.get_return(), episode.get_rewards(-1)) == (12, {0: 3, 1: 3})
    assert (
        episode.get_rewards(agent_ids=1) == {1: episode.agent_episodes[1].rewards} == {1: [1, 2, 3]}
    )


def test_the_algorithms_events_come_in_order_and_survive_a_checkpoint(build, tmp_path):
    log = tmp_path / "log"

    def note(event):
        def write():
            with log.open("a") as file:
                print(event, file=file)

        return write

    events = ["algorithm_init", "evaluate_start", "evaluate_end", "train_result"]
    functions = {f"on_{event}": note(event) for event in [*events, "checkpoint_loaded"]}
    algorithm = build("PPO", Corridor, evaluation_interval=1, **functions)
    algorithm.train()
    Algorithm.from_checkpoint(algorithm.save(tmp_path / "saved")).stop()
    assert log.read_text().split() == [*events, "algorithm_init", "checkpoint_loaded"]


def test_a_callback_can_ask_the_module_what_it_would_do(build):
    def compare(rl_module, episode, metrics_logger):
        outputs = rl_module.forward_inference({"obs": episode.get_observations(-1)[None]})
        metrics_logger.log_value("width", outputs["action_dist_inputs"].shape[1])

    assert build("PPO", Aim, on_episode_start=compare).train()["env_runners"]["width"] == 2


def test_only_windows_and_running_values_outlast_an_iteration():
    logger = MetricsLogger()
    for value in (2, 4):
        logger.log_dict({"sum": value}, reduce="sum")
        logger.log_value("all", value, reduce="lifetime_sum")
        logger.log_value("window", value, window=5)
        reduced = logger.reduce()
    assert reduced == {"sum": 4, "all": 6, "window": 3}
    with pytest.raises(TypeError, match="must be one number"):
        logger.log_value("array", np.zeros(2))
    with pytest.raises(ValueError, match="overlap"):
        logger.log_value(("sum", "part"), 1)


def test_a_callback_that_would_never_be_called_is_refused():
    class Shaping(DefaultCallbacks):
        def on_postprocess_trajectory(self, **kwargs): ...

    with pytest.raises(ValueError, match="does not support on_postprocess_trajectory"):
        PPOConfig().callbacks(Shaping)
    with pytest.raises(TypeError, match="Each worker makes its own"):
        PPOConfig().callbacks(Older())


@pytest.mark.parametrize(
    ("name", "env"), [("PPO", Nested), ("PPO", Corridor), ("DQN", Corridor), ("SAC", Corridor)]
)
def test_a_modules_likeliest_action_is_the_algorithms(name, env, build):
    def batch_of(seen):
        if isinstance(seen, dict):
            return {key: batch_of(part) for key, part in seen.items()}
        return tuple(map(batch_of, seen)) if isinstance(seen, tuple) else np.array([seen])

    algorithm = build(name, env)
    algorithm.train()
    for seed in range(5):
        seen = env().reset(seed=seed)[0]
        outputs = algorithm.get_module().forward_inference({"obs": batch_of(seen)})
        action = outputs["action_dist_inputs"].argmax() + env.action_space.start
        assert action == algorithm.compute_single_action(seen, explore=False)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_modules_actions_in_a_box_span_minus_one_to_one(name, build):
    algorithm, seen = build(name, Aim), np.array([[3.0]], np.float32)
    algorithm.train()
    module = algorithm.get_module()
    outputs = module.forward_inference({"obs": seen})["action_dist_inputs"]
    chances = module.get_inference_action_dist_cls().from_logits(outputs)
    expected = algorithm.compute_single_action(seen[0], explore=False)
    assert 4 + 3 * chances.to_deterministic().sample()[0] == pytest.approx(expected)
    assert chances.sample() != chances.sample()


def test_a_module_with_an_lstm_carries_its_state(build):
    module = build("PPO", Corridor, model={"use_lstm": True}).get_module()
    seen, state = np.random.default_rng(0).random((1, 2, 2)), module.get_initial_state()
    whole = module.forward_inference({"obs": seen, "state_in": state})["action_dist_inputs"]
    later = module.forward_inference({"obs": seen[:, :1], "state_in": state})["state_out"]
    second, fresh = (
        module.forward_inference({"obs": seen[:, 1:], "state_in": each})["action_dist_inputs"]
        for each in (later, state)
    )
    assert second == pytest.approx(whole[:, 1:]) and fresh != pytest.approx(second)


def test_peek_sees_the_result_beside_what_was_logged(build):
    seen = []

    def on_train_result(metrics_logger):
        seen.append(metrics_logger.peek(("env_runners", "episode_return_mean"), default=-1))

    algorithm = build(
        "PPO",
        Counter,
        env_config={"end": "terminated"},
        on_train_result=on_train_result,
        on_episode_end=lambda metrics_logger: metrics_logger.log_value("own", 2, window=3),
    )
    assert [algorithm.train()["timesteps_total"] for _ in range(2)] == [2048, 4096]
    assert seen == [6, 6]
    both = algorithm.metrics.peek("env_runners")
    assert (both["own"], both["episode_len_mean"]) == (2, 3)
    assert algorithm.metrics.peek(("env_runners", "absent"), default=-1) == -1


def test_dqns_module_explores_only_when_asked_to(build):
    module, batch = build("DQN", "CartPole-v1").get_module(), {"obs": np.ones((99, 4))}
    assert len({*module.forward_inference(batch)["actions"]}) == 1
    assert {*module.forward_exploration(batch)["actions"]} == {0, 1}


def test_results_and_samples_have_their_older_keys(build, tmp_path):
    counts, pair = [], make_multi_agent(lambda _: Counter({"end": "terminated"}))
    settings = {"env_config": {"num_agents": 2}, "train_batch_size": 600, "kl_coeff": 0.5}
    algorithm = build(
        "PPO", pair, on_sample_end=lambda samples: counts.append(samples.count), **settings
    )
    result = algorithm.train()
    assert (counts, result["agent_timesteps_total"]) == ([600], 1200)
    assert result["env_runners"]["episode_reward_mean"] == 12
    assert result["hist_stats"]["episode_reward"] == [12] * 100
    assert result["hist_stats"]["policy_default_policy_reward"] == [6] * 200
    own = result["learners"]["default_policy"]
    assert own["total_loss"] == pytest.approx(own["policy_loss"] + (own["kl"] + own["vf_loss"]) / 2)
    assert algorithm.evaluate()["evaluation"]["episode_reward_mean"] == 12
    algorithm.restore(algorithm.save(tmp_path))
    assert algorithm.train()["num_agent_steps_sampled"] == 2400


def test_a_curriculum_makes_the_environments_anew(build):
    ends = set()

    def on_episode_end(env_runner, episode):
        ends.add((env_runner.config.in_evaluation, episode.is_terminated))

    def harder(runner):
        runner.config.environment(env_config={"end": "truncated"})
        runner.make_env()

    algorithm = build(
        "PPO", Counter, env_config={"end": "terminated"}, on_episode_end=on_episode_end
    )
    algorithm.env_runner_group.foreach_env_runner(harder)
    algorithm.train(), algorithm.evaluate()
    assert ends == {(False, False), (True, True)}
    with pytest.raises(RuntimeError, match="being sampled"):
        build("PPO", Corridor, on_episode_end=lambda env_runner: env_runner.make_env()).train()
