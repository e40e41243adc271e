"""What RLlib's tutorials import and call. On Ray, these need ray[rllib] and PyTorch."""

from importlib import import_module

import numpy as np
import pytest

from api.engine import ENGINE

for needed in ["gymnasium"] if ENGINE == "raylite" else ["gymnasium", "torch", "tree"]:
    pytest.importorskip(needed)


def rllib(name):
    module, _, member = name.partition(":")
    found = import_module(f"{ENGINE}.rllib.{module}")
    return getattr(found, member) if member else found


keys = rllib("utils.metrics")


@pytest.fixture
def config(cluster):
    return (
        rllib("algorithms.ppo:PPOConfig")()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=2)
        .training(train_batch_size_per_learner=256, minibatch_size=64, num_epochs=1)
        .reporting(min_sample_timesteps_per_iteration=0)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_callbacks_log_metrics_of_training_and_of_evaluation(workers, config):
    class Angles(rllib("callbacks.callbacks:RLlibCallback")):
        def on_episode_start(self, *, episode, **kwargs):
            episode.custom_data["angles"] = []

        def on_episode_step(self, *, episode, env, env_index, **kwargs):
            angle = env.envs[env_index].unwrapped.state[2]
            assert episode.get_observations(-1)[2] == pytest.approx(angle, abs=1e-6)
            episode.custom_data["angles"].append(abs(angle))

        def on_episode_end(self, *, episode, metrics_logger, **kwargs):
            metrics_logger.log_value("ends", 1, reduce="sum")
            metrics_logger.log_value(("pole", "angle"), episode.custom_data["angles"][-1], window=9)
            metrics_logger.log_value("longest", len(episode.custom_data["angles"]), reduce="max")

    def mark(*, result, **kwargs):
        result["marked"] = result["training_iteration"]

    config.callbacks(Angles, on_train_result=mark).env_runners(num_env_runners=workers)
    algorithm = config.evaluation(evaluation_interval=1, evaluation_duration=4).build_algo()
    result = algorithm.train()
    algorithm.stop()
    sampled = result[keys.ENV_RUNNER_RESULTS]
    assert sampled["ends"] == sampled[keys.NUM_EPISODES] > 0
    assert sampled["longest"] == sampled[keys.EPISODE_LEN_MAX]
    assert 0.2 < sampled["pole"]["angle"] < 0.3
    evaluated = result[keys.EVALUATION_RESULTS][keys.ENV_RUNNER_RESULTS]
    assert evaluated["ends"] == evaluated[keys.NUM_EPISODES] >= 4
    assert result["marked"] == 1


def test_a_module_maps_observations_to_a_distribution(config):
    columns = rllib("core.columns:Columns")
    model = rllib("core.rl_module.default_model_config:DefaultModelConfig")(fcnet_hiddens=[8])
    algorithm = config.rl_module(model_config=model).build_algo()
    module, seen = algorithm.get_module(), np.random.default_rng(0).random((5, 4), np.float32)
    batch = {columns.OBS: import_module("torch").from_numpy(seen) if ENGINE == "ray" else seen}
    logits = module.forward_inference(batch)[columns.ACTION_DIST_INPUTS]
    algorithm.stop()
    chances = module.get_inference_action_dist_cls().from_logits(logits)
    greedy = chances.to_deterministic().sample()
    assert logits.shape == (5, 2) and chances.sample().shape == (5,)
    assert greedy.tolist() == logits.argmax(1).tolist()
    assert np.exp(chances.logp(greedy).tolist()) + np.exp(
        chances.logp(1 - greedy).tolist()
    ) == pytest.approx(1)


def test_the_metrics_logger_reduces_each_way():
    logger = rllib("utils.metrics.metrics_logger:MetricsLogger")()
    for value in (1, 2, 6):
        logger.log_value("ema", value)
        logger.log_value("window", value, window=2)
        for method in ("mean", "min", "max", "sum", "lifetime_sum", "item"):
            logger.log_value(("by", method), value, reduce=method)
    expected = {"mean": 3, "min": 1, "max": 6, "sum": 9, "lifetime_sum": 9, "item": 6}
    assert {method: logger.peek(("by", method)) for method in expected} == expected
    assert (logger.peek("ema"), logger.peek("window")) == pytest.approx((1.0599, 4))
    assert logger.peek("absent", default=7) == 7


def test_agents_take_turns_and_only_the_chosen_policy_learns(config):
    from gymnasium.spaces import Box, Discrete

    class Turns(rllib("env.multi_agent_env:MultiAgentEnv")):
        def __init__(self, config=None):
            super().__init__()
            self.agents = self.possible_agents = ["a", "b", "c"]
            self.observation_spaces = dict.fromkeys(self.agents, Box(0, 9, (1,)))
            self.action_spaces = dict.fromkeys(self.agents, Discrete(2))

        def reset(self, *, seed=None, options=None):
            self.moves = 0
            return {"a": np.zeros(1, "f")}, {}

        def step(self, actions):
            (mover,) = actions
            assert mover == "abc"[self.moves % 3]
            self.moves += 1
            seen = {"abc"[self.moves % 3]: np.full(1, self.moves, "f")}
            return seen, {mover: self.moves}, {"__all__": self.moves == 6}, {}, {}

    config.environment(Turns).multi_agent(
        policies={"first", "rest"},
        policy_mapping_fn=lambda agent, episode, **_: "first" if agent == "a" else "rest",
        policies_to_train=["rest"],
    )
    algorithm = config.build_algo()
    result = algorithm.train()
    algorithm.stop()
    summary = result[keys.ENV_RUNNER_RESULTS]
    assert (summary["episode_return_mean"], summary["episode_len_mean"]) == (21, 6)
    assert summary["agent_episode_returns_mean"] == {"a": 5, "b": 7, "c": 9}
    assert summary["module_episode_returns_mean"] == {"first": 5, "rest": 16}
    assert "policy_loss" in result["learners"]["rest"]
    assert "policy_loss" not in result["learners"].get("first", ())


def test_a_function_runs_on_every_env_runner(config):
    def count(runner):
        return runner.worker_index, runner.env and len(runner.env.unwrapped.envs)

    changes = {"env_config": {"max_episode_steps": 3}}
    config.env_runners(num_env_runners=1).evaluation(
        evaluation_interval=1, evaluation_config=changes
    )
    algorithm = config.build_algo()
    assert algorithm.env_runner_group.foreach_env_runner(count) == [(0, None), (1, 2)]
    assert algorithm.evaluate()[keys.ENV_RUNNER_RESULTS]["episode_len_mean"] == 3
    algorithm.stop()
