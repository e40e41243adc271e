"""What `ci/libraries/train` runs."""

import json
import os
import random
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import raylite
from raylite import train
from raylite.util import state
from support import torch_training, wait_until
from support.cluster_fixtures import check_empty, cluster, folder  # noqa: F401
from support.training import fit

ROOT = Path(__file__).resolve().parents[2]


def weights(result):
    return torch_training.load(result.checkpoint)[1]


def fit_slowly(**settings):
    loop = torch_training.training(lambda step: time.sleep(0.02))
    endless = train.FailureConfig(max_failures=-1)
    keep = train.CheckpointConfig(num_to_keep=1)
    trainer = train.torch.TorchTrainer
    return fit(loop, trainer=trainer, failure_config=endless, checkpoint_config=keep, **settings)


@pytest.mark.timeout(1200)
def test_ranks_and_nodes_are_killed_at_random_moments(cluster):  # noqa: F811
    cluster.add_node(num_cpus=0)
    cluster.connect()
    nodes = [cluster.add_node(num_cpus=1) for _ in range(3)]
    wanted, draw, kills = weights(fit_slowly()), random.Random(0), {"ranks": 0, "nodes": 0}
    for _ in range(15):
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(fit_slowly)
            for _ in range(6):
                filters = [("state", "=", "ALIVE"), ("class_name", "=", "loop")]
                found = wait_until(lambda: run.done() or state.list_actors(filters=filters))  # noqa: B023
                time.sleep(draw.uniform(0, 0.25))
                if run.done() or found is True:
                    break
                victim = draw.choice(found)
                if draw.random() < 0.8:
                    with suppress(ProcessLookupError):
                        os.kill(victim.pid, signal.SIGKILL)
                        kills["ranks"] += 1
                elif lost := [node for node in nodes if node.node_id == victim.node_id]:
                    cluster.remove_node(lost[0], allow_graceful=False)
                    nodes = [*(set(nodes) - {lost[0]}), cluster.add_node(num_cpus=1)]
                    kills["nodes"] += 1
            torch.testing.assert_close(weights(run.result()), wanted, rtol=0, atol=0)
    print(f"The weights of 15 runs were exact, after these kills: {kills}")
    assert min(kills.values()) > 0
    assert raylite.is_initialized()


def test_the_driver_is_killed_at_random_moments(start, start_script):
    source = """
        import sys, time
        from raylite import train
        from support import torch_training
        from support.training import fit

        ray.init("local", num_cpus=2)
        loop = torch_training.training(lambda step: print("step") or time.sleep(0.05))
        print("done", fit(loop, trainer=train.torch.TorchTrainer, name="killed").path)
    """
    draw, kills = random.Random(0), 0
    while True:
        script = start_script(source)
        wait_until(lambda: "step" in script.stdout or script.process.poll() is not None)  # noqa: B023
        time.sleep(draw.uniform(0, 0.4))
        if "done" in script.stdout or script.process.poll() is not None:
            break
        script.close()
        kills += 1
    result = train.Result.from_path(script.finish().wait_for("done"))
    start()
    torch.testing.assert_close(weights(result), weights(fit_slowly()), rtol=0, atol=0)
    print(f"The weights were exact after {kills} kills of the driver")
    assert kills > 1


def test_rays_linear_example_runs_unchanged(start_python):
    example = Path(os.environ["RAY_SOURCE"], "ray/train/examples/pytorch/torch_linear_example.py")
    script = start_python("-m", "raylite", "run", example, "--smoke-test").finish()
    assert float(script.wait_for("{'loss': ").rstrip("}")) < 1


def test_the_example_reads_trains_tunes_and_serves(start_python):
    def inside(x, y):
        body = json.dumps({"x": x, "y": y}).encode()
        with suppress(OSError), urllib.request.urlopen("http://127.0.0.1:8000", body) as answer:
            return json.load(answer)["inside"]

    script = start_python(ROOT / "examples/train_to_serve.py", "points.csv")
    assert float(script.wait_for("Serving").split()[-1].rstrip(".")) > 0.95
    assert wait_until(lambda: inside(0.1, -0.2)) > 0.9
    assert inside(0.9, 0.9) < 0.1
    os.kill(script.pid, signal.SIGINT)
    script.process.wait()
