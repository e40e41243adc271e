"""RLlib runs with many workers. ci/libraries/rllib starts them, with PYTHONPATH set."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import gymnasium
from rllib_learning import TASKS, has_passed, run

import raylite
from raylite.cluster_utils import Cluster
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


if __name__ == "__main__":
    on_three_nodes() if sys.argv[1] == "cluster" else play_pong(sys.argv[1], float(sys.argv[2]))
