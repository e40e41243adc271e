"""A trial that fails is retried or reported, and the others go on."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from raylite import tune
from support import Tally
from support.tuning import Climber, climb, column, fit, history, report_with_state, state_in, tuner

pytestmark = pytest.mark.usefixtures("session")


def divide(config):
    tune.report({"score": 1})
    tune.report({"score": 1 / config["x"]})


def test_an_error_keeps_its_class_and_traceback_and_spares_the_others(capsys):
    results = tuner(divide, {"x": tune.grid_search([1, 0, 2])}).fit()

    assert (results.num_errors, results.num_terminated) == (1, 2)
    assert isinstance(results[1].error, ZeroDivisionError) and results.errors == [results[1].error]
    path = Path(results[1].path, "error.txt")
    assert '1 / config["x"]' in path.read_text()
    assert str(path) in capsys.readouterr().err
    reloaded = tune.Tuner.restore(results.experiment_path, divide).get_results()
    assert isinstance(reloaded[1].error, ZeroDivisionError)


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        (lambda config: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda config: sys.exit(3), "sys.exit(3)"),
        (lambda config: tune.report({"lock": threading.Lock()}), "lock"),
        (lambda config: tune.report(0.5), "metrics must be a dict"),
        (lambda config: tune.report({}, checkpoint=tune.Checkpoint("gone")), "is not a folder"),
        (type("NoStep", (tune.Trainable,), {}), "must define step"),
        (type("NoDict", (tune.Trainable,), {"step": lambda self: 1}), "must return a dict"),
        (type("BadSetup", (Climber,), {"setup": lambda self, config: config["typo"]}), "typo"),
    ],
)
def test_each_kind_of_failure_names_its_cause(trainable, message):
    result = tuner(trainable).fit()[0]
    assert message in str(result.error)
    assert message in Path(result.path, "error.txt").read_text()


def test_a_config_that_cannot_be_pickled_fails_only_its_trial():
    with pytest.warns(UserWarning, match="param_space cannot be pickled"):
        results = tuner(lambda config: 1, {"x": tune.grid_search([threading.Lock(), 1])}).fit()
    assert "lock" in str(results[0].error) and results[1].error is None


@pytest.mark.parametrize("fail", [lambda: 1 / 0, lambda: os._exit(1)])
def test_a_retry_goes_on_from_the_checkpoint(fail, attempts):
    def flaky(config):
        attempt = attempts.add()
        for step in range(state_in(tune.get_checkpoint(), 0) + 1, 6):
            report_with_state({"step": step}, step)
            if step == 2 * attempt:
                fail()

    result = fit(flaky, failure_config=tune.FailureConfig(max_failures=2))[0]
    assert history(result, "step") == history(result, "training_iteration") == [1, 2, 3, 4, 5]
    assert attempts.count == 3


def test_retries_run_out(attempts):
    failures = tune.FailureConfig(max_failures=2)
    results = tuner(lambda config: attempts.add() / 0, failure_config=failures).fit()
    assert (results.num_errors, attempts.count) == (1, 3)


def test_fail_fast_ends_the_run_and_may_raise():
    options = {"num_samples": 50, "max_concurrent_trials": 1}
    failures = tune.FailureConfig(fail_fast=True)
    assert len(tuner(divide, {"x": 0}, failure_config=failures, **options).fit()) == 1
    with pytest.raises(ZeroDivisionError):
        tune.run(divide, config={"x": 0}, fail_fast="raise", verbose=0, **options)


def test_run_raises_at_the_end_unless_told_not_to():
    with pytest.raises(tune.TuneError, match=r"Trials did not complete.*error\.txt"):
        tune.run(divide, config={"x": 0}, verbose=0)
    analysis = tune.run(divide, config={"x": 0}, verbose=0, raise_on_failed_trial=False)
    assert [trial.status for trial in analysis.trials] == ["ERROR"]


def test_a_class_cleans_up_after_an_error_and_an_error_in_cleanup_loses_nothing(tmp_path, capsys):
    class Messy(Climber):
        def cleanup(self):
            Tally(tmp_path / "cleanups").add()
            raise OSError("cannot clean up")

    results = tuner(Messy, {"rate": tune.grid_search([1, "text"]), "steps": 1}).fit()
    assert results[0].error is None and isinstance(results[1].error, TypeError)
    assert Tally(tmp_path / "cleanups").count == 2
    assert "failed while it cleaned up" in capsys.readouterr().err


def test_an_error_in_a_callback_leaves_an_experiment_that_can_be_restored(storage, attempts):
    class Faulty(tune.Callback):
        def on_trial_result(self, result, **info):
            if result["step"] == 2 and attempts.add() == 1:
                raise KeyError("a typo")

    with pytest.raises(KeyError, match="a typo"):
        fit(climb, {"rate": 1, "steps": 3}, num_samples=3, name="it", callbacks=[Faulty()])
    results = tune.Tuner.restore(storage / "it", climb).fit()
    assert [history(result, "step") for result in results] == [[1, 2, 3]] * 3


@pytest.mark.parametrize(
    ("option", "steps"),
    [({}, [1]), ({"resume_errored": True}, [1, 2]), ({"restart_errored": True}, [11, 12])],
)
def test_failed_trials_can_be_resumed_or_restarted(option, steps, attempts):
    def flaky(config):
        attempt = attempts.add()
        if (step := state_in(tune.get_checkpoint())) is None:
            step = 10 * (attempt - 1) + 1
            report_with_state({"step": step}, step)
        tune.report({"step": step + 1 + 0 // (attempt - 1)})

    path = tuner(flaky).fit().experiment_path
    results = tune.Tuner.restore(path, flaky, **option).fit()
    assert history(results[0], "step") == steps
    assert column(results, "training_iteration") == [len(steps)]
    assert results.num_errors == (not option)
