"""Compares SAC on Pendulum-v1 with Stable-Baselines3's, where that is installed.

The measure is the time from process start to a greedy policy that averages -200 over 100 episodes.
The policy is judged after every 512 steps, and the time of judging is left out. raylite has its
defaults. Stable-Baselines3 runs with its RL Zoo settings, and then with raylite's.

Each run is one new process with one thread.
"""

import json
import sys
import time

ENV, GOAL, ROUND, MOST_STEPS = "Pendulum-v1", -200, 512, 30_000


def with_raylite(seed):
    """Like the others, return a function that trains and counts steps, and one that acts."""
    from raylite.rllib.algorithms.sac import SACConfig

    config = SACConfig().environment(ENV).reporting(min_sample_timesteps_per_iteration=ROUND)
    algorithm = config.debugging(seed=seed).build()
    return (
        lambda: algorithm.train()["timesteps_total"],
        lambda batch: [algorithm.compute_single_action(each, explore=False) for each in batch],
    )


def with_stable_baselines3(seed, envs=1, learning_rate=1e-3, **settings):
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env

    copies = make_vec_env(ENV, n_envs=envs, seed=seed)
    model = SAC("MlpPolicy", copies, learning_rate, seed=seed, device="cpu", **settings)
    return (
        lambda: model.learn(ROUND, reset_num_timesteps=False).num_timesteps,
        lambda batch: model.predict(batch, deterministic=True)[0],
    )


def with_raylites_settings(seed):
    settings = {"batch_size": 128, "gamma": 0.98, "tau": 0.01, "n_steps": 3, "gradient_steps": 8}
    settings.update(learning_starts=512, policy_kwargs={"net_arch": [64, 64]})
    return with_stable_baselines3(seed, 16, 3e-3, **settings)


ENGINES = {
    "raylite": with_raylite,
    "stable_baselines3": with_stable_baselines3,
    "stable_baselines3, with raylite's settings": with_raylites_settings,
}


def mean_return(act, seed):
    import gymnasium
    import numpy as np

    envs, total = gymnasium.make_vec(ENV, 100), 0.0
    observations, _ = envs.reset(seed=seed)
    for _ in range(200):
        observations, rewards, *_ = envs.step(np.array(act(observations)))
        total += rewards.mean()
    return total


def measure(engine, seed, started):
    """Return steps, seconds and CPU seconds. The steps are None if it never reached the goal."""
    train, act = ENGINES[engine](seed)
    judging = cpu_judging = 0.0
    while True:
        steps, now, cpu_now = train(), time.time(), time.process_time()
        times = now - started - judging, cpu_now - cpu_judging
        if mean_return(act, 10**6 * (seed + 1) + steps) >= GOAL:
            return steps, *times
        if steps > MOST_STEPS:
            return None, *times
        judging += time.time() - now
        cpu_judging += time.process_time() - cpu_now


def main():
    import argparse
    from importlib.util import find_spec
    from statistics import median

    from rllib_speed import in_new_process

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    print("| SAC of | Seconds to solve: median (range) | CPU seconds | Steps |\n|---|--:|--:|--:|")
    for engine in ENGINES:
        if find_spec(engine.partition(",")[0]) is None:
            print(f"| {engine} | not installed |")
            continue
        runs = [in_new_process(engine, "solve", seed, __file__) for seed in seeds]
        steps, walls, cpus = zip(*runs, strict=True)
        needed = f"{steps.count(None)} unsolved" if None in steps else f"{median(steps):,.0f}"
        print(
            f"| {engine} | {median(walls):.2f} ({min(walls):.2f} to {max(walls):.2f}) "
            f"| {median(cpus):.2f} | {needed} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        engine, _, seed, started = sys.argv[2:]
        print("measured:", json.dumps(measure(engine, int(seed), float(started))))
    else:
        main()
