"""Trainers that Tune runs."""

import os

import pytest

import raylite
from raylite import train, tune
from raylite.tune.integration.ray_train import TuneReportCallback
from raylite.tune.schedulers import ASHAScheduler
from support import wait_until
from support.training import count_to, files_in, fit, report_files, steps_in

pytestmark = pytest.mark.usefixtures("session")


def test_trials_that_hold_every_cpu_still_train_on_datasets():
    pytest.importorskip("pyarrow", reason="This needs the data extra.")

    def loop():
        rows = sum(1 for _ in train.get_dataset_shard("rows").iter_rows())
        train.report({"rows": rows, "id": train.get_context().get_trial_id(), "in": os.getcwd()})

    def trial(config):
        rows = raylite.data.range(12).map(dict)
        fit(loop, config["workers"], datasets={"rows": rows}, callbacks=[TuneReportCallback()])

    results = tune.Tuner(trial, param_space={"workers": tune.grid_search([1, 2, 3, 1, 2])}).fit()
    assert [each.metrics["rows"] for each in results] == [12, 6, 4, 12, 6]
    for each in results:
        assert (each.metrics["id"], each.metrics["in"]) == (each.metrics["trial_id"], each.path)


def test_a_trainer_is_a_trainable_that_can_be_stopped():
    def loop(config):
        for step in range(4):
            report_files({"score": config["gain"] * step + config["base"]}, {"step.json": step})

    trainer = train.DataParallelTrainer(
        loop,
        train_loop_config={"base": 100, "gain": 0},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(name="search"),
    )
    halving = ASHAScheduler(grace_period=2, reduction_factor=2)
    results = tune.Tuner(
        trainer,
        param_space={"train_loop_config": {"gain": tune.grid_search([3, 1])}},
        tune_config=tune.TuneConfig(metric="score", mode="max", scheduler=halving),
    ).fit()
    assert [each.metrics["score"] for each in results] == [109, 101]
    assert files_in(results.get_best_result().checkpoint) == {"step.json": 3}
    assert results.experiment_path.endswith("/search")
    assert train.Result.from_path(results[0].path).metrics["score"] == 109
    wait_until(lambda: raylite.available_resources().get("CPU") == 3)


def test_a_failed_trial_of_a_trainer_goes_on_from_its_checkpoint(attempts, tmp_path):
    def fail(step):
        if attempts.add() == 3:
            raise OSError("once")

    class Note(train.UserCallback):
        def after_exception(self, run_context, worker_exceptions):
            (tmp_path / "note").write_text(str(worker_exceptions[0].cause))

    run = train.RunConfig(failure_config=train.FailureConfig(max_failures=1), callbacks=[Note()])
    trainer = train.DataParallelTrainer(count_to(4, fail), run_config=run)
    (result,) = tune.Tuner(trainer, run_config=tune.RunConfig(name="own")).fit()
    assert "/own/" in result.path and (tmp_path / "note").read_text() == "once"
    assert (steps_in(result), attempts.count) == ([0, 1, 2, 3], 5)


def test_a_space_for_a_trainer_names_its_settings():
    with pytest.raises(ValueError, match=r"Write \{'train_loop_config': \{'lr'"):
        tune.Tuner(train.DataParallelTrainer(lambda: None), param_space={"lr": 1}).fit()
