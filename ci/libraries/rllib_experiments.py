"""Trains every experiment in a folder of YAML files with `rllib train`, each for a moment.

The files are those of RLlib's tuned_examples. An experiment passes if its settings are accepted as
they are, and if a shortened run then learns from a batch and reports every key of its `stop`.
Stand-ins replace only the GPUs, and the environments and functions that cannot be imported.
"""

import argparse
import contextlib
import copy
import io
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import yaml

from raylite.rllib import _cli, _envs, _yaml
from raylite.rllib.env import MultiAgentEnv
from raylite.tune.utils import flatten_dict

# A shortened run has at most this much of each. Nested settings count too.
LIMITS = {
    "num_workers": 2,
    "num_envs_per_worker": 2,
    "rollout_fragment_length": 20,
    "train_batch_size": 64,
    "sgd_minibatch_size": 32,
    "microbatch_size": 32,
    "num_sgd_iter": 2,
    "minibatch_buffer_size": 2,
    "learning_starts": 64,
    "num_steps_sampled_before_learning_starts": 64,
    "evaluation_interval": 1,
    "evaluation_duration": 1,
    "evaluation_num_episodes": 1,
    "min_time_s_per_iteration": 0,
    "min_time_s_per_reporting": 0,
}


def pendulum(config):
    return gymnasium.make("Pendulum-v1")


def cartpole(config):
    return gymnasium.make("CartPole-v1")


class CartPoles(MultiAgentEnv):
    def __init__(self, config):
        super().__init__()
        self.envs = {n: cartpole(config) for n in range(config["config"]["num_agents"])}
        self.possible_agents = list(self.envs)
        self.observation_space = self.envs[0].observation_space
        self.action_space = self.envs[0].action_space

    def reset(self, *, seed=None, options=None):
        self.agents = list(self.envs)
        return {agent: env.reset(seed=seed)[0] for agent, env in self.envs.items()}, {}

    def step(self, actions):
        steps = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        columns = [{agent: step[n] for agent, step in steps.items()} for n in range(5)]
        self.agents = [agent for agent, step in steps.items() if not np.any(step[2:4])]
        columns[2]["__all__"] = not self.agents
        return tuple(columns)


def own_policy(agent, *_):
    return f"p{agent}"


def stand_in(env):
    if isinstance(env, dict):
        return {"grid_search": list(map(stand_in, env["grid_search"]))}
    with contextlib.suppress(ImportError, ValueError):
        spec = _envs.find(env).spec
        if "mujoco" not in str(spec.entry_point):
            return env
    if "MultiAgent" in env:
        return "rllib_experiments:CartPoles"
    is_discrete = env.startswith("ray.") and not env.endswith(("ContActions", "Pendulum"))
    return f"rllib_experiments:{'cartpole' if is_discrete else 'pendulum'}"


def shortened(settings):
    if "grid_search" in settings:
        return settings["grid_search"][0]
    short = {k: shortened(v) if isinstance(v, dict) else v for k, v in settings.items()}
    for name in short.keys() & LIMITS:
        short[name] = (
            min(short[name], LIMITS[name]) if isinstance(short[name], int) else short[name]
        )
    return short


def train(experiment, folder):
    experiment["env"], config = stand_in(experiment["env"]), experiment.setdefault("config", {})
    if "multiagent" in config:
        config["multiagent"]["policy_mapping_fn"] = {"type": "rllib_experiments.own_policy"}
    _cli._completed(copy.deepcopy(experiment))

    short = shortened(experiment)
    short["stop"] = {**short.get("stop", {}), "training_iteration": 1}
    short["num_samples"] = 1
    (folder / "short.yaml").write_text(yaml.safe_dump({"short": short}, sort_keys=False))
    changes = {"num_gpus": 0, "min_sample_timesteps_per_iteration": 160}
    changes.update({name: 0 for name in config if name.startswith("num_gpus_per_learner")})
    changes.update({name: 160 for name in config if name.startswith("min_sample_timesteps")})
    if experiment["run"] != "A3C":
        changes["train_batch_size"] = short["config"].get("train_batch_size", 64)
    if experiment["run"] in ("DQN", "APEX", "DDPG", "APEX_DDPG", "TD3", "SAC"):
        changes["learning_starts"] = 64
    if "evaluation_interval" in config or "ALE" in str(short["env"]) or "-v4" in str(short["env"]):
        changes["horizon"] = 50
    command = ["train", f"-f={folder}/short.yaml", f"--storage-path={folder}", "--address=local"]
    if _cli.main([*command, f"--config={json.dumps(changes)}"]):
        raise RuntimeError("".join(each.read_text() for each in folder.glob("short/*/error.txt")))
    (file,) = folder.glob("short/*/result.json")
    result = flatten_dict(json.loads(file.read_text().splitlines()[-1]))
    assert result["num_env_steps_trained"] > 0, "It learnt from nothing."
    assert not (absent := short["stop"].keys() - result.keys()), f"Results lack {absent}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", help="run only the experiments whose names have one")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.path.append(os.path.dirname(os.path.abspath(__file__)))
    outcomes = []
    for file in sorted(options.folder.rglob("*.yaml")):
        for name, experiment in _yaml.read_file(str(file)).items():
            if options.words and not any(word in f"{file.name} {name}" for word in options.words):
                continue
            with tempfile.TemporaryDirectory() as folder:
                try:
                    with contextlib.redirect_stdout(io.StringIO()):
                        train(experiment, Path(folder))
                    outcomes.append("trains")
                except (Exception, SystemExit) as error:
                    outcomes.append(f"FAILS: {str(error).strip()[-1000:]}")
            print(f"{file.name} {name} {outcomes[-1]}", flush=True)
    passed = outcomes.count("trains")
    print(f"{passed} of {len(outcomes)} experiments train.")
    return not outcomes or passed < 0.9 * len(outcomes)


if __name__ == "__main__":
    sys.exit(main())
