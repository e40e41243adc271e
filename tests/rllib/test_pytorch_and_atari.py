"""These need the `torch` and `atari` extras. ci/libraries/rllib installs them."""

import numpy as np
import pytest

from raylite.rllib.algorithms import Algorithm
from raylite.rllib.models import ModelCatalog
from support.toy_envs import Aim, Corridor

torch = pytest.importorskip("torch")


def custom(input_shape, num_outputs, width):
    nn = torch.nn
    first = nn.Linear(input_shape[0], width)
    return nn.Sequential(first, nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, num_outputs))


@pytest.mark.parametrize(("name", "env"), [("A3C", Corridor), ("DDPG", Aim)])
def test_a_custom_model_learns_and_is_restored(name, env, build, learn, start, tmp_path):
    start()
    ModelCatalog.register_custom_model("mine", custom)
    algorithm = build(
        name, env, model={"custom_model": "mine", "custom_model_config": {"width": 32}}
    )
    learn(algorithm, 0.85, steps=100_000)
    restored = Algorithm.from_checkpoint(algorithm.save(tmp_path))
    assert restored.evaluate(20, seed=1) == algorithm.evaluate(20, seed=1)
    assert isinstance(algorithm.get_policy().model[1], torch.nn.BatchNorm1d)
    with pytest.raises(ValueError, match="Only the built-in MLP"):
        algorithm.export_policy_model(tmp_path)


def test_a_model_with_the_wrong_outputs_is_told_so(build):
    model = {"custom_model": lambda shape, outputs: torch.nn.Linear(shape[0], 9)}
    with pytest.raises(ValueError, match=r"shape \(batch, num_outputs\)"):
        build("PPO", Corridor, model=model).train()


@pytest.mark.parametrize(
    ("env", "shape", "is_retired"),
    [
        ("PongDeterministic-v4", (84, 84, 4), True),
        ("PongNoFrameskip-v4", (84, 84, 4), False),
        ("Pong-ramDeterministic-v4", (128,), True),
    ],
)
def test_pong_is_played_four_frames_at_a_time(env, shape, is_retired, build, capsys):
    pytest.importorskip("ale_py")
    quick = {"num_workers": 0, "num_envs_per_worker": 1, "timesteps_per_iteration": 40}
    algorithm = build("A3C", env, **quick)
    assert capsys.readouterr().err.count("is retired") == is_retired
    assert np.isfinite(algorithm.train()["learners"]["default_policy"]["vf_loss"])
    game = algorithm.make_env()
    first = game.reset()[0]
    for _ in range(30):
        seen, *_, info = game.step(algorithm.compute_single_action(first))
    assert (seen.shape, info["episode_frame_number"]) == (shape, 120)
    assert (seen != first).any()


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("PPO", Aim, {"train_batch_size": 256}),
        ("DQN", Corridor, {"noisy": True, "learning_starts": 400}),
        ("TD3", Aim, {"learning_starts": 400, "training_intensity": 8}),
    ],
)
def test_the_model_for_a_gpu_learns_and_is_saved_as_that_for_a_cpu(
    name, env, settings, build, monkeypatch, tmp_path
):
    """The CPU stands in for the device."""
    from raylite.rllib._torch import TorchModel

    init = TorchModel.__init__
    monkeypatch.setattr(TorchModel, "__init__", lambda *given: init(*given[:-1], False))
    plain, twin = (build(name, env, num_gpus=count, **settings) for count in (0, 1))
    plain.train(), twin.train()
    for key, array in plain.get_weights().items():
        np.testing.assert_allclose(twin.get_weights()[key], array, atol=2e-3)
    twin.export_policy_model(tmp_path / "exported")
    restored = Algorithm.from_checkpoint(twin.save(tmp_path), num_gpus=0)
    first, second = (each.evaluate(20, seed=1)["hist_stats"] for each in (restored, twin))
    assert first["episode_reward"] == pytest.approx(second["episode_reward"], abs=1e-4)
