"""Trials a second in raylite, Ray Tune and Optuna, with an objective that reports five times.

Each is a random search with default settings, so in raylite and Ray each trial has a fresh process.
The time is that of the search alone, after imports and `init`.
"""

import argparse
import importlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPORTS = 5
# Title: engine, whether it reuses processes, and trials (in full, and with --quick).
CASES = {
    "raylite": ("raylite", False, 1000, 50),
    "raylite, ten times the trials": ("raylite", False, 10_000, 500),
    "raylite, reuse_actors": ("raylite", True, 1000, 50),
    "Ray Tune": ("ray", False, 30, 4),
    "Ray Tune, reuse_actors": ("ray", True, 200, 10),
    "Optuna on SQLite, in one process": ("optuna", True, 500, 20),
}


def loss(x, step):
    return (x - 1) ** 2 + 1 / (step + 1)


def time_tune(engine, reuse_actors, trials, folder):
    ray, tune = importlib.import_module(engine), importlib.import_module(f"{engine}.tune")

    def objective(config):
        for step in range(REPORTS):
            tune.report({"loss": loss(config["x"], step)})

    ray.init(**({"include_dashboard": False} if engine == "ray" else {}))
    tuner = tune.Tuner(
        objective,
        param_space={"x": tune.uniform(-5, 5)},
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", num_samples=trials, reuse_actors=reuse_actors
        ),
        run_config=tune.RunConfig(storage_path=folder),
    )
    started = time.perf_counter()
    results = tuner.fit()
    elapsed_s = time.perf_counter() - started
    assert [result.metrics["training_iteration"] for result in results] == [REPORTS] * trials
    assert reuse_actors or len({result.metrics["pid"] for result in results}) > 0.9 * trials
    return elapsed_s


def time_optuna(trials, folder):
    import optuna

    def objective(trial):
        x = trial.suggest_float("x", -5, 5)
        for step in range(REPORTS):
            trial.report(loss(x, step), step)
        return loss(x, REPORTS - 1)

    storage = f"sqlite:///{folder}/study.db"
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler())
    started = time.perf_counter()
    study.optimize(objective, trials)
    return time.perf_counter() - started


def measure(python, engine, reuse_actors, trials):
    """Run one search in a process of its own, and return its trials a second."""
    here = Path(__file__).resolve()
    isolation = [here.parent.parent / "ci" / "no-network"] if engine == "ray" else []
    with tempfile.TemporaryDirectory() as folder:
        case = json.dumps([engine, reuse_actors, trials, folder])
        run = subprocess.run(
            [*isolation, python, here, "--case", case],
            env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0"},
            capture_output=True,
            text=True,
        )
        if run.returncode:
            sys.exit(f"{run.stdout}{run.stderr}\n{engine} failed with exit code {run.returncode}.")
        return trials / float(Path(folder, "seconds").read_text())


def main():
    engines = ["raylite", "ray", "optuna"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--ray-python", default=sys.executable, help="a Python that has ray[tune]")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only show that everything runs")
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        engine, _, trials, folder = options.case
        elapsed_s = time_optuna(trials, folder) if engine == "optuna" else time_tune(*options.case)
        Path(folder, "seconds").write_text(str(elapsed_s))
        return

    repeats = 1 if options.quick else options.repeats
    print("| Search | Trials | Trials a second | ms a trial |\n|---|--:|--:|--:|")
    for title, (engine, reuse_actors, full, quick) in CASES.items():
        if engine in options.engines:
            python = options.ray_python if engine == "ray" else sys.executable
            trials = quick if options.quick else full
            rates = [measure(python, engine, reuse_actors, trials) for _ in range(repeats)]
            rate = statistics.median(rates)
            spread = (max(rates) - min(rates)) / 2 / rate
            cells = f"{trials:,} | {rate:.3g} ±{spread:.0%} | {1000 / rate:,.1f}"
            print(f"| {title} | {cells} |", flush=True)
    print(
        f"\nThe median of {repeats} runs, ± half their range. {len(os.sched_getaffinity(0))} CPUs, "
        f"{platform.machine()}, Python {platform.python_version()}."
    )


if __name__ == "__main__":
    main()
