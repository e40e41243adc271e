"""Trainables and shortcuts for the tests of Tune. Trials import this, so it stays light."""

import json
import os
import tempfile
from dataclasses import fields

from raylite import tune


def tuner(trainable, space=None, **options):
    """Return a `Tuner`. `options` are the fields of `TuneConfig` and `RunConfig`."""
    searching = {f.name: options.pop(f.name) for f in fields(tune.TuneConfig) if f.name in options}
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(**searching),
        run_config=tune.RunConfig(**{"verbose": 0, **options}),
    )


def fit(trainable, space=None, **options):
    """Runs an experiment in which no trial may fail."""
    results = tuner(trainable, space, **options).fit()
    assert not results.errors, results.errors[0]
    return results


def report_with_state(metrics, state):
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "state.json"), "w") as file:
            json.dump(state, file)
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def state_in(checkpoint, default=None):
    if checkpoint is None:
        return default
    with checkpoint.as_directory() as folder, open(os.path.join(folder, "state.json")) as file:
        return json.load(file)


def history(result, key):
    with open(os.path.join(result.path, "result.json")) as file:
        return [json.loads(line).get(key) for line in file]


def column(results, key):
    return [result.metrics.get(key) for result in results]


def climb(config):
    """Adds `rate` to its score at each step, and checkpoints each time."""
    step, score = state_in(tune.get_checkpoint(), (0, 0))
    while step < config.get("steps", 10**9):
        step, score = step + 1, score + config["rate"]
        report_with_state({"step": step, "score": score}, (step, score))


class Climber(tune.Trainable):
    """`climb` as a class trainable."""

    def setup(self, config):
        self.steps = self.score = 0

    def step(self):
        self.steps, self.score = self.steps + 1, self.score + self.config["rate"]
        is_done = self.steps == self.config.get("steps")
        return {"step": self.steps, "score": self.score, "done": is_done}

    def save_checkpoint(self, folder):
        with open(os.path.join(folder, "state.json"), "w") as file:
            json.dump((self.steps, self.score), file)

    def load_checkpoint(self, folder):
        self.steps, self.score = state_in(tune.Checkpoint(folder))
