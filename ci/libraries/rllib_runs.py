"""Long or large RLlib runs. ci/libraries/rllib starts them, with PYTHONPATH set."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium
import psutil
from rllib_learning import TASKS, Task, has_passed, panel, run

import raylite
from raylite.cluster_utils import Cluster
from raylite.rllib.algorithms.a3c import A3C
from raylite.rllib.algorithms.ppo import PPO
from support.cgroups import child_cgroup

STORAGE = Path(os.environ["RAYLITE_STORAGE_PATH"])


def on_three_nodes():
    task, places = TASKS["apex-ddpg"], STORAGE / "places"
    places.mkdir()

    def make(config):
        if config.worker_index:
            node_id = raylite.get_runtime_context().get_node_id()
            (places / str(config.worker_index)).write_text(node_id)
        return gymnasium.make(task.env)

    cluster = Cluster(initialize_head=True, connect=True)
    for _ in range(2):
        cluster.add_node()
    outcome = run(task._replace(env=make), seed=0, num_workers=145)
    counts = sorted(Counter(file.read_text() for file in places.iterdir()).values())
    print(f"Workers by node: {counts}. Return {outcome['return']:.1f} after {outcome['steps']:,}.")
    assert len(counts) == 3 and sum(counts) == 145
    assert has_passed(task, outcome)


def play_pong(env, minutes):
    command = [sys.executable, "-m", "raylite.rllib", "train", "--run=A3C", f"--env={env}"]
    command += ['--config={"num_workers": 64}', f"--experiment-name={env}"]
    command.append(f"--stop={json.dumps({'time_total_s': 60 * minutes})}")
    most = 0
    with child_cgroup("pids", 1024) as group:
        training = subprocess.Popen(command, preexec_fn=group.enter)
        while training.poll() is None:
            most = max(most, int((group.folder / "pids.current").read_text()))
            with suppress(subprocess.TimeoutExpired):
                training.wait(1)
        refused = int((group.folder / "pids.events").read_text().split()[1])
    assert training.returncode == 0
    (file,) = (STORAGE / env).glob("*/result.json")
    last = json.loads(file.read_text().splitlines()[-1])
    print(
        f"{env}: {last['timesteps_total']:,} steps and {last['episodes_total']} games in "
        f"{last['time_total_s']:.0f} s, with at most {most} threads. The mean return is "
        f"{last['episode_reward_mean']}."
    )
    assert (refused, last["num_healthy_workers"], last["num_remote_worker_restarts"]) == (0, 64, 0)
    assert last["episodes_total"] > 0, "No game was finished. Give it more MINUTES, or more CPUs."


def start_on_pixels():
    """Time is from the start of the process. Memory counts each shared page once."""
    raylite.init("local")
    algorithm, driver = A3C({"num_workers": 64}, "PongDeterministic-v4"), psutil.Process()
    for iteration in range(1, 4):
        algorithm.train()
        seconds, processes = time.time() - driver.create_time(), [driver, *driver.children(True)]
        cpu_seconds = sum(sum(each.cpu_times()[:2]) for each in processes)
        gib = sum(each.memory_full_info().pss for each in processes) / 2**30
        print(f"Result {iteration}: {seconds:.1f} s, {cpu_seconds:.1f} CPU s, {gib:.2f} GiB")
        assert gib < 2
    algorithm.stop()


def learn_pong(minutes):
    """One process. It stops early once its last 100 games average 18."""
    model = {"fcnet_hiddens": [128, 128], "fcnet_activation": "relu", "vf_share_layers": True}
    settings = {"env_config": {"obs_type": "ram"}, "observation_filter": "MeanStdFilter"}
    settings.update(num_envs_per_env_runner=16, num_epochs=4, entropy_coeff=0.01, model=model)
    settings.update(lr=[[0, 7e-4], [10_000_000, 1e-4]], timesteps_per_iteration=100_000, seed=0)
    algorithm, curve, started = PPO(settings, "ALE/Pong-v5"), [(0, -21)], time.time()
    while curve[-1][1] < 18 and time.time() - started < 60 * minutes:
        result = algorithm.train()
        curve.append((result["timesteps_total"], result["episode_reward_mean"]))
        print(
            *curve[-1],
            f"{time.time() - started:.0f} s, {time.process_time():.0f} CPU s",
            flush=True,
        )
    judged = algorithm.evaluate(100)
    print(
        f"100 greedy games: {judged['episode_reward_mean']}, worst {judged['episode_reward_min']}"
    )
    task = Task("PPO", "ALE/Pong-v5 from RAM", 21, 0, 0, -21)
    drawn = "\n".join(panel(task, [{"steps": curve[-1][0], "curve": curve}]))
    Path("build/rllib-pong.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" width="540" height="356" '
        'viewBox="-50 -28 270 178" font-size="8" font-family="sans-serif">\n'
        f'<rect x="-50" y="-28" width="270" height="178" fill="white"/>\n{drawn}\n</svg>\n'
    )
    assert judged["episode_reward_mean"] > 0


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    runs = {"cluster": on_three_nodes, "start": start_on_pixels, "pong": learn_pong}
    runs.get(name, partial(play_pong, name))(*map(float, arguments))
