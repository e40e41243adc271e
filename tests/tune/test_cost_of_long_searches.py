"""The driver's work grows in proportion to the results and the trials. Operations are counted."""

import csv
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from raylite import tune
from raylite.tune import _logs, _suggestions
from raylite.tune.schedulers import HyperBandScheduler, PopulationBasedTraining
from raylite.tune.search.optuna import OptunaSearch
from raylite.tune.trial import Trial, _TrialList
from support.tuning import Climber, fit, history


@pytest.fixture
def rows_read(monkeypatch):
    """How many results the driver has read back from the logs, each time that it did."""
    counts, read = [], _logs._read_results

    def counting(folder):
        counts.append(len(results := read(folder)))
        return results

    monkeypatch.setattr(_logs, "_read_results", counting)
    return counts


def pbt(**options):
    return PopulationBasedTraining("step", "score", "max", 1, 0, {"rate": [1, 2]}, **options)


def table_of(result):
    with open(Path(result.path, "progress.csv"), newline="") as file:
        return list(csv.DictReader(file))


def test_a_trial_resumes_without_reading_its_results(session, rows_read):
    options = {"max_concurrent_trials": 1, "reuse_actors": True, "num_samples": 2}
    results = fit(Climber, {"steps": 10}, scheduler=pbt(quantile_fraction=0), **options)
    assert history(results[0], "iterations_since_restore") == [1] * 10
    assert [row["step"] for row in table_of(results[0])] == [str(step) for step in range(1, 11)]
    assert not rows_read


def test_new_columns_cost_in_proportion_to_the_results_and_all_arrive(session, rows_read):
    def widen(config):
        for step in range(300):
            tune.report({f"key{step}": step})

    (result,) = fit(widen)
    assert sum(rows_read) < 5 * 300
    table = table_of(result)
    assert [row[f"key{step}"] for step, row in enumerate(table)] == list(map(str, range(300)))


def test_a_growing_searcher_is_saved_in_proportion_to_the_trials(session, monkeypatch):
    sizes, checksum = [], _suggestions._checksum

    def measuring(path):
        sizes.append(Path(path).stat().st_size)
        return checksum(path)

    monkeypatch.setattr(_suggestions, "_checksum", measuring)
    options = {"metric": "score", "mode": "max", "reuse_actors": True, "num_samples": 400}
    fit(Climber, {"rate": tune.uniform(0, 1), "steps": 1}, search_alg=OptunaSearch(), **options)
    assert sum(sizes) < 400 * 2 * _suggestions._SAVED_BYTES_PER_TRIAL


def lines_run_by(scheduler, count):
    """Run trials one at a time to their third step, and count the lines of Python that it takes."""
    trials, lines = _TrialList(), 0

    def stop_trial(trial):
        trials.move(trial, Trial.TERMINATED)
        scheduler.on_trial_remove(controller, trial)

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    controller = SimpleNamespace(
        trials=trials,
        stop_trial=stop_trial,
        has_waiting_trials=True,
        is_replaying=False,
        request_checkpoint=lambda trial: None,
        clone=lambda *arguments: None,
        commit=lambda: None,
    )
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        while trials.count_of(Trial.TERMINATED) < count:
            controller.expects_more = len(trials) < count
            looks_ahead = controller.expects_more and scheduler._lookahead
            if looks_ahead or (trial := scheduler.choose_trial_to_run(controller)) is None:
                assert controller.expects_more
                trials.add(trial := Trial("it", config={"rate": 1}, trial_id=str(len(trials))))
                scheduler.on_trial_add(controller, trial)
                continue
            trials.move(trial, Trial.RUNNING)
            step = trial.last_result.get("step", 0) + 1
            trial.last_result = {"step": step, "score": int(trial.trial_id) * 37 % 101}
            trial._saved = [SimpleNamespace(metrics=trial.last_result)]
            scheduler.on_trial_result(controller, trial, trial.last_result)
            stop_trial(trial) if step == 3 else trials.move(trial, Trial.PAUSED)
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize(
    "make",
    [
        lambda: pbt(log_config=False),
        lambda: pbt(log_config=False, synch=True),
        lambda: HyperBandScheduler("step", "score", "max", max_t=3**9),
    ],
    ids=["pbt", "synchronous_pbt", "hyperband"],
)
def test_ten_times_the_trials_cost_a_scheduler_ten_times_the_work(make):
    assert lines_run_by(make(), 1000) < 12 * lines_run_by(make(), 100)
