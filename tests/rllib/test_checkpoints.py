import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from raylite._training.storage import STAGING_FOLDER
from raylite.rllib import register_env
from raylite.rllib._checkpoints import locate
from raylite.rllib.algorithms import Algorithm
from support.toy_envs import Aim, Corridor, Nested

FIXTURE = Path(__file__).parents[1] / "fixtures/rllib-checkpoint-v1"
CASES = [("PPO", Aim), ("PPO", Nested), ("A3C", Corridor), ("DQN", Corridor), ("DDPG", Aim)]


def actions(act, env):
    env.observation_space.seed(0)
    return np.array([act(env.observation_space.sample()) for _ in range(20)])


def greedy(algorithm):
    return lambda observation: algorithm.compute_single_action(observation, explore=False)


@pytest.mark.parametrize(("name", "env"), CASES)
def test_a_policy_acts_alike_restored_and_exported(name, env, build, tmp_path):
    trained = build(name, env, num_workers=0, min_sample_timesteps_per_iteration=1500)
    steps = trained.train()["timesteps_total"]
    expected, saved = actions(greedy(trained), env), trained.save(tmp_path / "saved")
    other = build(name, env, num_workers=0, seed=1)
    other.restore(saved)
    for restored in (other, Algorithm.from_checkpoint(saved)):
        assert_array_equal(actions(greedy(restored), env), expected)
        for part, array in trained._arrays().items():
            assert_array_equal(restored._arrays()[part], array)
        result = restored.train()
        assert result["training_iteration"] == 2
        assert result["timesteps_total"] == steps + result["timesteps_this_iter"]

    trained.export_policy_model(tmp_path / "exported")
    module = {"__file__": str(tmp_path / "exported/policy.py")}
    exec(Path(module["__file__"]).read_text(), module)
    assert_allclose(actions(module["Policy"](), env), expected, rtol=1e-5)


def test_an_exported_policy_needs_only_numpy(build, learn, start_python, tmp_path):
    algorithm = build("PPO", Corridor)
    learn(algorithm, 1)
    algorithm.export_policy_model(tmp_path)
    source = (
        "import sys; sys.modules.update(raylite=None, gymnasium=None); from policy import Policy;"
        "print([Policy()([100 + at, 50 + at % 2]) for at in range(4)])"
    )
    assert start_python("-c", source, cwd=tmp_path).finish().stdout == "[5, 6, 5, 6]\n"


def test_a_registered_environment_travels_with_the_checkpoint(build, run_script, tmp_path):
    register_env("only-here", lambda config: Corridor(config))
    build("PPO", "only-here").save(tmp_path / "saved")
    source = f"""
        from raylite.rllib.algorithms import Algorithm
        print(Algorithm.from_checkpoint({str(tmp_path / "saved")!r}).train()["training_iteration"])
    """
    assert run_script(source).stdout == "1\n"


def rewritten(folder, change):
    with np.load(FIXTURE / "algorithm.npz") as file:
        np.savez(folder / "algorithm.npz", **change(dict(file)))
    return folder


def test_version_1_loads_from_either_byte_order(tmp_path):
    """The fixture is PPO on CartPole-v1. It must never change."""

    def swap(arrays):
        return {name: a.astype(a.dtype.newbyteorder(">")) for name, a in arrays.items()}

    for folder in (FIXTURE, rewritten(tmp_path, swap)):
        algorithm = Algorithm.from_checkpoint(folder)
        assert algorithm.evaluate(2, seed=0)["episode_reward_mean"] == 500
    assert algorithm.train()["episode_reward_mean"] > 20


def test_a_checkpoint_that_cannot_serve_says_why_and_changes_nothing(build, tmp_path):
    algorithm = build("PPO", Corridor)
    before = algorithm.get_weights()["model"]
    with pytest.raises(FileNotFoundError, match=r"has no algorithm\.npz"):
        algorithm.restore(tmp_path)
    with pytest.raises(ValueError, match="do not fit: policy/"):
        algorithm.restore(FIXTURE)
    later = np.frombuffer(json.dumps({"version": 3}).encode(), np.uint8)
    with pytest.raises(ValueError, match="A later raylite"):
        algorithm.restore(rewritten(tmp_path, lambda arrays: {**arrays, "about": later}))
    (tmp_path / "algorithm.npz").write_bytes((FIXTURE / "algorithm.npz").read_bytes()[:999])
    with pytest.raises(ValueError, match="is damaged"):
        algorithm.restore(tmp_path)
    assert_array_equal(algorithm.get_weights()["model"], before)
    assert algorithm.iteration == 0


def test_a_checkpoint_that_had_not_fully_arrived_is_not_the_latest(build, tmp_path):
    whole = build("PPO", Corridor, num_workers=0).save(tmp_path / "checkpoint_000000")
    (tmp_path / STAGING_FOLDER).mkdir()
    (tmp_path / STAGING_FOLDER / "algorithm.npz").touch()
    assert locate(tmp_path) == Path(whole)


def test_a_file_systems_keys_are_not_saved_and_are_asked_for_again(build, tmp_path, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    env_config = {"store": fsspec.filesystem("memory", secret="the-secret-key")}
    build("PPO", lambda _: Corridor(), env_config=env_config, num_workers=0).save(tmp_path)
    assert b"the-secret-key" not in (locate(tmp_path) / "algorithm.npz").read_bytes()
    monkeypatch.setattr("raylite._training.keyless._pickled", {})  # As in another process.
    with pytest.raises(ValueError, match=r"credentials.*from_checkpoint\(path, env_config="):
        Algorithm.from_checkpoint(tmp_path)
    Algorithm.from_checkpoint(tmp_path, env_config=env_config).stop()


def test_version_1_from_a_gpu_loads_on_a_cpu(tmp_path):
    plain = Algorithm.from_checkpoint(FIXTURE)
    shapes = [shape for part in plain._policy.model.parts for shape in part.shapes]

    def as_from_a_gpu(arrays):
        about = json.loads(arrays["about"].tobytes())
        about["settings"]["num_gpus"] = 1
        for name in ("policy/model", "adam/mean", "adam/square"):
            layers = np.split(arrays[name], np.cumsum(np.prod(shapes, 1))[:-1])
            layers = map(np.reshape, layers, shapes)
            arrays[name] = np.concatenate([np.append(a[:, :-1], a[:, -1]) for a in layers])
        return {**arrays, "about": np.frombuffer(json.dumps(about).encode(), np.uint8)}

    restored = Algorithm.from_checkpoint(rewritten(tmp_path, as_from_a_gpu), num_gpus=0)
    for name, array in plain._arrays().items():
        assert_array_equal(restored._arrays()[name], array)
