"""Starting, recovering and stepping with Train, beside torchrun and Ray Train.

    make bench-train [BENCH="--rounds 3 ENGINE ..."]

Two ranks train one small model with DDP, and save a checkpoint every 500 steps. After the timed
steps, rank 1 kills itself. Each round is a new program, and the table has the rounds' medians.
"""

import argparse
import importlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ENGINES = ("torchrun", "raylite", "ray")
STEPS, CHECKPOINT_STEPS = 4000, 500


def steps(folder, load, save):
    """Note when each phase is reached, on the clock that all of the machine's processes share."""
    import torch

    def note(name):
        if torch.distributed.get_rank() == 1:
            with open(Path(folder, "times"), "a") as file:
                print(json.dumps([name, time.monotonic()]), file=file)

    torch.manual_seed(0)
    layers = torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers)
    first, weights = load() or (0, model.state_dict())
    model.load_state_dict(weights)
    shared = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, labels = torch.randn(128, 256), torch.randint(10, (128,))
    for step in range(first, STEPS + 1):
        if step == STEPS and not first:
            note("killed")
            if torch.distributed.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(shared(inputs), labels).backward()
        optimizer.step()
        if step == first:
            note("recovered" if first else "started")
        if (step + 1) % CHECKPOINT_STEPS == 0:
            save((step + 1, model.state_dict()))


def under_torchrun(folder):
    import torch

    # A restarted rank would otherwise read the addresses that the dead ones left in the store.
    store = torch.distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = torch.distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=int(os.environ["RANK"]), world_size=2
    )
    path = Path(folder, "state.pt")

    def save(state):
        if torch.distributed.get_rank() == 0:
            torch.save(state, path)
        torch.distributed.barrier()

    steps(folder, lambda: path.exists() and torch.load(path), save)
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads at times abort an interpreter that is finalising.


def under_trainer(engine, folder):
    import torch

    ray, train = importlib.import_module(engine), importlib.import_module(f"{engine}.train")

    def load():
        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as stored:
                return torch.load(Path(stored, "state.pt"))

    def save(state):
        with tempfile.TemporaryDirectory() as stored:
            if is_first := torch.distributed.get_rank() == 0:
                torch.save(state, Path(stored, "state.pt"))
            train.report({"step": state[0]}, train.Checkpoint(stored) if is_first else None)

    ray.init("local", num_cpus=2, include_dashboard=False)
    importlib.import_module(f"{engine}.train.torch").TorchTrainer(
        lambda: steps(folder, load, save),
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=folder, failure_config=train.FailureConfig(1)),
    ).fit()


def measure(engine):
    with tempfile.TemporaryDirectory() as folder:
        launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --max-restarts 1"
        words = f"{launcher} --nproc-per-node 2".split() if engine == "torchrun" else []
        command = [sys.executable, *words, __file__, "--inside", folder, engine]
        began = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        if done.returncode:
            sys.exit(f"{engine} failed:\n{done.stdout}{done.stderr}")
        at = dict(map(json.loads, Path(folder, "times").read_text().splitlines()))
    rate = (STEPS - 1) / (at["killed"] - at["started"])
    return at["started"] - began, at["recovered"] - at["killed"], rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=ENGINES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        (engine,) = options.engines
        if engine == "torchrun":
            return under_torchrun(options.inside)
        return under_trainer(engine, options.inside)
    rounds = [{each: measure(each) for each in options.engines} for _ in range(options.rounds)]
    print("| Launcher | To the first step, s | From a kill to the next step, s | Steps a second |")
    print("|---|--:|--:|--:|")
    for engine in options.engines:
        cells = []
        for values in zip(*(each[engine] for each in rounds), strict=True):
            middle = statistics.median(values)
            cells.append(f"{middle:.3g} ±{(max(values) - min(values)) / 2 / middle:.0%}")
        print(f"| {engine} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
