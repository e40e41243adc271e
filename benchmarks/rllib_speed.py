"""Compares PPO on CartPole-v1 with Stable-Baselines3's and RLlib's, where those are installed.

solve: From process start to a greedy policy that averages 475 over 100 episodes. The policy is
judged after every 2,048 steps or so, and the time of judging is left out. raylite has its
defaults, Stable-Baselines3 its RL Zoo settings, and RLlib its defaults with a rate that suits.

rate: Steps a second, learning included, after a warm-up. All have the RL Zoo settings.

Each run is one new process with one thread, and no rollout workers.
"""

import json
import os
import sys
import time

ENV = "CartPole-v1"
ROUND = 2048
ZOO = {"gamma": 0.98, "lr": 1e-3, "lambda_": 0.8, "grad_clip": 0.5, "num_epochs": 20}
ZOO.update(train_batch_size=256, minibatch_size=256, vf_loss_coeff=0.5, clip_param=0.2)
LIMIT_S = 45  # Of CPU time, after which a run has failed to solve.
RATE_S = 3


def with_raylite(seed, is_equal):
    """Like the others, return a function that trains and counts steps, and one that acts."""
    from raylite.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment(ENV).debugging(seed=seed)
    if is_equal:
        config.training(**ZOO).env_runners(num_envs_per_env_runner=8, observation_filter="NoFilter")
    algorithm = config.build()
    return (
        lambda: algorithm.train()["timesteps_total"],
        lambda batch: [algorithm.compute_single_action(each, explore=False) for each in batch],
    )


def with_stable_baselines3(seed, is_equal):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def falling(first):  # To zero at 100,000 steps, as in the Zoo.
        return first if is_equal else lambda _: first * max(0, 1 - done[0] / 100_000)

    def note(*_):
        done[0] = model.num_timesteps
        return True

    done = [0]
    model = PPO(
        "MlpPolicy",
        make_vec_env(ENV, n_envs=8, seed=seed),
        learning_rate=falling(ZOO["lr"]),
        clip_range=falling(ZOO["clip_param"]),
        n_steps=32,
        batch_size=ZOO["minibatch_size"],
        n_epochs=ZOO["num_epochs"],
        gamma=ZOO["gamma"],
        gae_lambda=ZOO["lambda_"],
        seed=seed,
        device="cpu",
    )
    return (
        lambda: model.learn(ROUND, note, reset_num_timesteps=False).num_timesteps,
        lambda batch: model.predict(batch, deterministic=True)[0],
    )


def with_ray(seed, is_equal):
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment(ENV).debugging(seed=seed).env_runners(num_env_runners=0)
    if is_equal:
        config.training(**ZOO, use_kl_loss=False).env_runners(num_envs_per_env_runner=8)
        config.rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
    else:
        config.training(lr=3e-4, num_epochs=6, vf_loss_coeff=0.01, train_batch_size=ROUND)
    algorithm = config.build_algo()

    def act(batch):
        outputs = algorithm.get_module().forward_inference({"obs": torch.from_numpy(batch)})
        return outputs["action_dist_inputs"].argmax(1).numpy()

    return lambda: int(algorithm.train()["num_env_steps_sampled_lifetime"]), act


ENGINES = {"raylite": with_raylite, "stable_baselines3": with_stable_baselines3, "ray": with_ray}


def is_solved(act, seed):
    import gymnasium
    import numpy as np

    envs = gymnasium.make_vec(ENV, 100)
    observations, _ = envs.reset(seed=seed)
    is_up, lost = np.ones(100, bool), 0
    for _ in range(500):
        lost += 100 - is_up.sum()
        if lost > 100 * (500 - 475):
            return False
        observations, _, has_fallen, *_ = envs.step(np.array(act(observations)))
        is_up &= ~has_fallen
    return True


def measure(engine, test, seed, started):
    """Return steps, seconds and CPU seconds. The steps are None if it ran out of time."""
    train, act = ENGINES[engine](seed, test == "rate")
    if test == "rate":
        first, began, cpu_began = train(), time.time(), time.process_time()
        steps = train()
        while time.process_time() - cpu_began < RATE_S:
            steps = train()
        return steps - first, time.time() - began, time.process_time() - cpu_began
    judging = cpu_judging = 0.0
    while True:
        steps, now, cpu_now = train(), time.time(), time.process_time()
        times = now - started - judging, cpu_now - cpu_judging
        if is_solved(act, 10**6 * (seed + 1) + steps):
            return steps, *times
        if times[1] > LIMIT_S:
            return None, *times
        judging += time.time() - now
        cpu_judging += time.process_time() - cpu_now


def in_new_process(engine, test, seed, script=__file__):
    import subprocess

    command = [sys.executable, script, "--one", engine, test, str(seed)]
    if engine == "ray":
        command.insert(0, os.path.join(os.path.dirname(__file__), "../ci/no-network"))
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run([*command, str(time.time())], env=variables, capture_output=True)
    if done.returncode:
        sys.exit(f"{engine} failed:\n{done.stderr.decode()[-3000:]}")
    return json.loads(done.stdout.rpartition(b"measured:")[2].splitlines()[0])


def main():
    import argparse
    from importlib.util import find_spec
    from statistics import median

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--seeds", type=int, default=5, help="RLlib, being slow, runs one")
    options = parser.parse_args()
    print(
        "| PPO of | Seconds to solve: median (range) | CPU seconds | Steps | Steps a second | "
        "Steps a CPU second |\n|---|--:|--:|--:|--:|--:|"
    )
    for engine in options.engines:
        if find_spec(engine) is None:
            print(f"| {engine} | not installed |")
            continue
        count, seconds, cpu_seconds = in_new_process(engine, "rate", 0)  # It also warms the caches.
        seeds = range(1 if engine == "ray" else options.seeds)
        steps, walls, cpus = zip(*(in_new_process(engine, "solve", s) for s in seeds), strict=True)
        needed = f"{steps.count(None)} unsolved" if None in steps else f"{median(steps):,.0f}"
        print(
            f"| {engine} | {median(walls):.2f} ({min(walls):.2f} to {max(walls):.2f}) "
            f"| {median(cpus):.2f} | {needed} "
            f"| {count / seconds:,.0f} | {count / cpu_seconds:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        engine, test, seed, started = sys.argv[2:]
        print("measured:", json.dumps(measure(engine, test, int(seed), float(started))))
    else:
        main()
