import os
import signal

import pytest

import raylite
from raylite.cluster_utils import Cluster
from raylite.rllib import register_env
from support import has_exited, wait_until
from support.toy_envs import Corridor, Watched, seedings


@pytest.fixture
def watched(build, start, tmp_path):
    def watched(name, env_config=(), **settings):
        start()
        env_config = {"folder": str(tmp_path), **dict(env_config)}
        return build(name, Watched, env_config=env_config, **{"num_workers": 2, **settings})

    return watched


def train_until(algorithm, condition):
    return wait_until(lambda: condition(result := algorithm.train()) and result)


def test_more_workers_than_cpus_share_them_and_each_copy_has_its_seed(watched, tmp_path, capsys):
    algorithm = watched("PPO", num_workers=5, num_envs_per_worker=2)
    algorithm.train()
    assert algorithm.train()["num_healthy_workers"] == 5
    assert capsys.readouterr().err.count("5 rollout workers share 2 CPUs") == 1
    workers, copies, pids, seeds = zip(*seedings(tmp_path), strict=True)
    assert len({*zip(workers, copies, strict=True)}) == len(set(seeds)) == 10
    algorithm.stop()
    wait_until(lambda: all(map(has_exited, pids)))


@pytest.mark.parametrize("name", ["PPO", "A3C", "APEX"])
def test_a_dead_worker_is_replaced(name, watched, learn, tmp_path):
    algorithm = watched(name, num_envs_per_worker=4)
    train_until(algorithm, lambda _: len(seedings(tmp_path)) == 8)
    os.kill(seedings(tmp_path)[0][2], signal.SIGKILL)
    result = train_until(algorithm, lambda _: len(seedings(tmp_path)) == 12)
    assert (result["num_remote_worker_restarts"], result["num_healthy_workers"]) == (1, 2)
    assert len({seed for *_, seed in seedings(tmp_path)}) == 12
    learn(algorithm, 1, steps=result["timesteps_total"] + 100_000)


def test_a_dead_replay_shard_is_filled_again(watched):
    algorithm = watched("APEX", learning_starts=0, num_replay_buffer_shards=1)
    before = algorithm.train()["num_env_steps_trained"]
    raylite.kill(algorithm._learners["default_policy"].replay.actors[0], no_restart=False)
    train_until(algorithm, lambda result: result["num_env_steps_trained"] > before + 5000)


def test_a3c_does_not_wait_for_a_slow_worker(watched, gate):
    algorithm = watched("A3C", {"held_worker": 1, "gate": gate})
    algorithm.train()
    gate.wait_for_arrivals()
    assert algorithm.train()["learners"]["default_policy"]["staleness"] == 0
    gate.open()
    train_until(algorithm, lambda result: result["learners"]["default_policy"]["staleness"] > 0)


def test_an_environment_that_raises_or_always_crashes_is_reported(watched, tmp_path):
    algorithm = watched("PPO", num_workers=1)
    (tmp_path / "raise").touch()
    with pytest.raises(OSError, match="The sensor is unplugged"):
        algorithm.train()
    (tmp_path / "raise").rename(tmp_path / "crash")
    with pytest.raises(RuntimeError, match=r"died 5 times in a row.*num_env_runners to 0"):
        algorithm.train()
    (tmp_path / "crash").unlink()
    assert algorithm.train()["timesteps_total"] > 0


def test_pinned_workers_alone_make_the_environment_and_outlive_a_board(build):
    def on_a_board(config):
        assert raylite.get_runtime_context().get_node_id() in board_ids
        return Corridor()

    cluster = Cluster(initialize_head=True, connect=True)
    try:
        boards = [cluster.add_node(resources={"sensor": 1}) for _ in range(2)]
        board_ids = [board.node_id for board in boards]
        register_env("on-a-board", on_a_board)
        pinned = {"num_workers": 2, "custom_resources_per_worker": {"sensor": 1}}
        algorithm = build("PPO", "on-a-board", **pinned)
        assert algorithm.train()["num_healthy_workers"] == 2
        cluster.remove_node(boards[0])
        train_until(algorithm, lambda result: result["num_healthy_workers"] == 1)
        assert algorithm.evaluate(3)["episodes_this_iter"] == 3
        algorithm.stop()
    finally:
        raylite.shutdown()
        cluster.shutdown()
