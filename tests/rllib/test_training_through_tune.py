import json
import re
import signal

import pytest

from raylite.rllib import _cli, _yaml

CORRIDOR = "--env=support.toy_envs:Corridor-v2"
EXPERIMENT = """\
corridor:
  run: PPO
  env: support.toy_envs:Corridor
  stop:
    env_runners/episode_return_mean: 2
    timesteps_total: 1e3
  config:
    lr: {grid_search: [1e-3, 2.5E-4]}
    train_batch_size: 1.024e3
    timesteps_per_iteration: 0
"""


@pytest.fixture
def rllib(start_python, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLITE_STORAGE_PATH", str(tmp_path / "results"))
    return lambda *words, code=0: start_python("-m", "raylite.rllib", *words).finish(code)


def results(folder):
    files = sorted(folder.glob("*/result.json"))
    return [[json.loads(line) for line in file.read_text().splitlines()] for file in files]


def test_it_trains_to_the_threshold_and_the_checkpoint_serves(rllib, tmp_path):
    config = '--config={"num_workers": 3, "seed": 0, "timesteps_per_iteration": 1000}'
    first = rllib("train", "--run=PPO", CORRIDOR, config, "--experiment-name=first", "--num-cpus=2")
    assert (first.stdout + first.stderr).count("3 rollout workers share 2 CPUs") == 1
    (history,) = results(tmp_path / "results/first")
    reached = [result["episode_reward_mean"] >= 0.8 for result in history]
    assert reached == [False] * (len(history) - 1) + [True]
    assert list(tmp_path.glob("results/first/*/events.out.tfevents.*"))
    checkpoint = re.search("rllib evaluate (.*)", first.stdout)[1]
    assert "5 episodes: mean return 1.0" in rllib("evaluate", checkpoint, "--episodes=5").stdout

    stop = f"--stop={{training_iteration: {len(history) + 1}}}"
    restore = f"--restore={tmp_path}/results/first"
    second = rllib("train", restore, stop, "--experiment-name=second", "-vv")
    assert re.search(f"iteration {len(history) + 1}: .* steps/s policy_loss=", second.stdout)
    ((resumed,),) = results(tmp_path / "results/second")
    assert resumed["timesteps_total"] > history[-1]["timesteps_total"]
    assert resumed["num_healthy_workers"] == 3


def test_an_experiment_file_runs_each_variant(rllib, tmp_path):
    (tmp_path / "experiment.yaml").write_text(EXPERIMENT)
    rllib("train", "-f", tmp_path / "experiment.yaml")
    lasts = [history[-1] for history in results(tmp_path / "results/corridor")]
    assert [last["learners"]["default_policy"]["cur_lr"] for last in lasts] == [0.001, 0.00025]
    assert [last["timesteps_total"] for last in lasts] == [1024, 1024]


def test_ctrl_c_leaves_a_checkpoint_of_an_environment_in_the_working_folder(start_python, tmp_path):
    (tmp_path / "mine.py").write_text("from support.toy_envs import Aim\nclass Mine(Aim): pass")
    # As the installed command does, this keeps the working folder off the path.
    command = tmp_path / "bin/rllib"
    command.parent.mkdir()
    command.write_text("import sys; from raylite.rllib._cli import main; sys.exit(main())")
    flags = ["--run=A3C", "--env=mine:Mine", "--config={timesteps_per_iteration: 500}", "-v"]
    training = start_python(command, "train", *flags, "--storage-path=out", cwd=tmp_path)
    training.wait_for("A3C_")
    training.process.send_signal(signal.SIGINT)
    checkpoint = re.search("rllib evaluate (.*)", training.finish().stdout)[1]
    assert "until Ctrl-C" in training.stderr
    assert (
        "mean return" in start_python(command, "evaluate", checkpoint, cwd=tmp_path).finish().stdout
    )


def test_a_tutorial_loads_its_module_from_a_checkpoint_and_acts(start_python, tmp_path):
    (tmp_path / "program.py").write_text(f"""if True:
        from pathlib import Path
        import numpy as np
        from ray.rllib.agents.sac import SACTrainer
        from ray.rllib.algorithms.callbacks import DefaultCallbacks
        from ray.rllib.algorithms.ppo.ppo import PPOConfig
        from ray.rllib.core.rl_module import RLModule
        from ray.rllib.env import BaseEnv
        from ray.rllib.evaluation import Episode, RolloutWorker
        from ray.rllib.policy import Policy
        from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, SampleBatch
        from ray.rllib.utils.spaces.space_utils import unsquash_action
        from support.toy_envs import Aim

        class Typed(DefaultCallbacks):
            def on_episode_end(self, *, worker, base_env, policies, episode, **kwargs):
                given = worker, base_env, policies[DEFAULT_POLICY_ID], episode
                assert tuple(map(type, given)) == (RolloutWorker, BaseEnv, Policy, Episode)

        algorithm = PPOConfig().environment(Aim).callbacks(Typed).build_algo()
        algorithm.train()
        folder = Path(algorithm.save_to_path({str(tmp_path / "saved")!r}))
        module = RLModule.from_checkpoint(folder / "learner_group/learner/rl_module/default_policy")
        outputs = module.forward_inference({{SampleBatch.OBS: np.array([[3.0]])}})
        action = unsquash_action(outputs["action_dist_inputs"][0, :1], Aim.action_space)
        print(np.allclose(action, algorithm.compute_single_action([3.0], explore=False)))
    """)
    assert start_python("-m", "raylite", "run", tmp_path / "program.py").finish().stdout == "True\n"


def test_a_program_for_ray_runs_unchanged(start_python, tmp_path):
    (tmp_path / "program.py").write_text(f"""if True:
        from ray import tune
        from ray.rllib.agents.ppo import PPOTrainer
        from ray.rllib.algorithms.algorithm import Algorithm
        from ray.rllib.algorithms.ppo import PPOConfig
        from ray.rllib.utils.annotations import PublicAPI
        from ray.rllib.utils.framework import try_import_tf
        from ray.rllib.utils.metrics.learner_info import LEARNER_INFO, LEARNER_STATS_KEY
        from ray.rllib.utils.test_utils import check_learning_achieved
        from support.toy_envs import Corridor

        tf1, tf, version = try_import_tf()
        Corridor = PublicAPI(stability="beta")(Corridor)
        tune.register_env("corridor", Corridor)
        config = PPOConfig().environment("corridor").training(lr=tune.choice([0.004]))
        run = tune.RunConfig(stop={{"training_iteration": 1}}, storage_path={str(tmp_path)!r})
        (result,) = tune.Tuner("PPO", param_space=config, run_config=run).fit()
        assert result.metrics["info"][LEARNER_INFO]["default_policy"][LEARNER_STATS_KEY]["kl"] > 0
        check_learning_achieved([result], 0)
        try:
            check_learning_achieved([result], 1)
        except ValueError:
            algorithm = Algorithm.from_checkpoint(checkpoint=result.checkpoint)
        assert isinstance(algorithm, PPOTrainer)
        print("lr:", algorithm.config.lr)
    """)
    assert (
        "lr: 0.004" in start_python("-m", "raylite", "run", tmp_path / "program.py").finish().stdout
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--run=ppo", CORRIDOR], "Did you mean 'PPO'?"),
        (["--run=PPO"], "Name an environment"),
        ([CORRIDOR], "Name an algorithm"),
        (["--run=PPO", CORRIDOR, '--config={"gama": 1}'], "Did you mean 'gamma'?"),
        (["--run=PPO", CORRIDOR, "--config=gamma=1"], "takes a mapping"),
        (["--run=PPO", CORRIDOR, '--stop={"timestep_total": 1}'], "mean 'timesteps_total'?"),
        (["--run=PPO", CORRIDOR, "--stop={evaluation/episode_len_mean: 1}"], "evaluation_interval"),
        (["--run=PPO", CORRIDOR, "--config={gama: 1, lr: -1}"], "There are 2 mistakes"),
        (["--restore=absent"], "does not exist"),
        (["-f", "absent.yaml"], "Cannot read the experiment file absent.yaml"),
    ],
)
def test_a_mistake_is_caught_before_anything_starts(words, message, capsys, monkeypatch):
    monkeypatch.syspath_prepend(".")  # The command adds to the path, and this restores it.
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["train", *words])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [
        EXPERIMENT.replace("\n", "\r\n").encode("utf-8-sig"),
        EXPERIMENT.encode("utf-16"),
        EXPERIMENT.replace("\n", "  \n").encode(),
        f"---\n{EXPERIMENT}---\n".encode(),
    ],
    ids=["windows", "utf-16", "trailing-spaces", "markers"],
)
def test_a_file_reads_alike_however_it_was_saved(data, tmp_path):
    (tmp_path / "file").write_bytes(data)
    config = _yaml.read_file(tmp_path / "file")["corridor"]["config"]
    assert (config["lr"], config["train_batch_size"]) == ({"grid_search": [0.001, 0.00025]}, 1024)


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: 1\nb: 2\na: 3", "Line 3 .* 'a' a second time"), ("a:\n\tb: 1", "Line 2 .* not tabs")],
)
def test_an_unclear_file_is_refused_by_line(text, message):
    with pytest.raises(ValueError, match=message):
        _yaml.parse(text, "the file")
