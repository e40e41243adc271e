"""Training functions and checkpoints that the tests of Train share."""

import importlib
import json
import os
import tempfile
from pathlib import Path

from api.engine import ENGINE

train = importlib.import_module(f"{ENGINE}.train")
trainers = importlib.import_module(
    "ray.train.v2.api.data_parallel_trainer" if ENGINE == "ray" else "raylite.train"
)


def fit(function, workers=2, trainer=trainers.DataParallelTrainer, scaling=None, **settings):
    """Settings of `RunConfig` are given beside the trainer's own."""
    run = {k: settings.pop(k) for k in list(settings) if k in train.RunConfig.__annotations__}
    run.setdefault("storage_path", os.environ["RAYLITE_STORAGE_PATH"])
    scaling = train.ScalingConfig(num_workers=workers, **scaling or {})
    return trainer(
        function, scaling_config=scaling, run_config=train.RunConfig(**run), **settings
    ).fit()


def rank():
    return train.get_context().get_world_rank()


def report_files(metrics, files, **options):
    """Report a checkpoint with a JSON file for each name, or with no files, none."""
    with tempfile.TemporaryDirectory() as folder:
        for name, value in files.items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(value))
        train.report(metrics, checkpoint=train.Checkpoint(folder) if files else None, **options)


def files_in(checkpoint):
    with checkpoint.as_directory() as folder:
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {str(path.relative_to(folder)): json.loads(path.read_text()) for path in paths}


def count_to(steps, before_report=lambda step: None):
    """Return a function whose ranks each keep a list of the steps and world sizes so far."""

    def loop():
        checkpoint, size = train.get_checkpoint(), train.get_context().get_world_size()
        done = files_in(checkpoint)["0.json"] if checkpoint else []
        for step in range(len(done), steps):
            done.append([step, size])
            before_report(step)
            report_files({"step": step}, {f"{rank()}.json": done})

    return loop


def steps_in(result):
    return [step for step, _ in files_in(result.checkpoint)["0.json"]]
