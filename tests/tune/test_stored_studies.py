"""A stored Optuna study is continued only by the same search."""

import os
import re
import signal
import subprocess
import sys
import threading
import warnings
from functools import partial

import numpy as np
import optuna
import pytest

from raylite import tune
from raylite.tune.search.optuna import OptunaSearch
from support.tuning import fit

SPACE = {"x": tune.uniform(0, 1), "kind": tune.choice([int, float])}
OTHERS = [
    ({"mode": "max"}, r"directions \['minimize'\], not \['maximize'\]"),
    ({"metric": "gain"}, r"metrics \['loss'\], not \['gain'\]"),
    ({"metric": ["loss", "gain"], "mode": ["min", "min"]}, "directions"),
    ({"space": {"y": tune.uniform(0, 1)}}, r"parameters \['kind', 'x'\], not \['y'\]"),
    ({"space": {**SPACE, "x": tune.randint(0, 2)}}, "FloatDistribution.* for x, not IntDist"),
    ({"space": {**SPACE, "kind": tune.choice([float, int])}}, "other choices for kind"),
    ({"space": {**SPACE, "kind": tune.choice([0, 1])}}, "other choices for kind"),
]


@pytest.fixture
def search():
    """Runs one trial of a search, always in the same storage, and returns its study."""

    def search(space=SPACE, metric="loss", mode="min", **options):
        searcher = OptunaSearch(space, metric, mode, storage=search.storage, **options)
        searcher.suggest("a")
        searcher.on_trial_complete("a", {"loss": 1, "gain": 2})
        return searcher.study

    search.storage = optuna.storages.InMemoryStorage()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield search


@pytest.mark.parametrize(("change", "message"), OTHERS)
def test_another_search_is_refused_by_name_and_otherwise_gets_its_own(search, change, message):
    named, unnamed = search(study_name="it"), search()
    with pytest.raises(ValueError, match=f"'it' has .*{message}.*another study_name"):
        search(study_name="it", **change)
    for count in (1, 2):
        with pytest.warns(UserWarning, match=f"{message}.*so this search is in 'optuna-2'"):
            assert len(search(**change).trials) == count
    assert len(named.trials) == len(unnamed.trials) == 1
    assert len(search(study_name="it").trials) == len(search().trials) == 2


class Net:
    def __init__(self, width):
        self.width, self.itself, self.lock = width, self, threading.Lock()


CHOICES = {
    "late": lambda n: {**{f"option_number_{i}": i for i in range(20)}, "width": n},
    "object": Net,
    "array": lambda n: np.insert(np.zeros(5000), 2500, n),
    "float": lambda n: 1 + n * 1e-9,
    "closure": lambda n: lambda: n,
    "lambda": lambda n: (lambda: 1) if n == 1 else (lambda: 300),
    "partial": lambda n: partial(Net, Net(n)),
    "pattern": lambda n: re.compile("a" * 300 + str(n)),
}


@pytest.mark.parametrize("kind", CHOICES)
def test_choices_are_compared_by_all_their_contents(search, kind):
    def run(n):
        return search({"m": tune.choice([CHOICES[kind](n), ()])}, study_name="it")

    run(1)
    with pytest.raises(ValueError, match="other choices for m"):
        run(300)
    assert len(run(1).trials) == 2


def test_equal_choices_match_in_another_run_whatever_the_order_of_sets(tmp_path):
    program = f"""if True:
        from types import SimpleNamespace
        from raylite import tune
        from raylite.tune.search.optuna import OptunaSearch
        names = set("abcdefgh")
        choices = [names, dict.fromkeys(names), SimpleNamespace(names=[frozenset(names)])]
        options = dict(storage="sqlite:///{tmp_path}/studies.db", study_name="it")
        searcher = OptunaSearch(dict(m=tune.choice(choices)), "loss", "min", **options)
        searcher.suggest("a")
        print(len(searcher.study.trials))
    """
    for count in "12":
        variables = {**os.environ, "PYTHONHASHSEED": count}
        output = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
        assert output.strip() == count


def test_a_study_with_no_trials_takes_the_choices_of_its_first(search):
    unused = OptunaSearch(SPACE, "loss", "min", storage=search.storage, study_name="it")
    assert not unused.study.trials
    search({**SPACE, "kind": tune.choice([str, bytes])}, study_name="it")
    with pytest.raises(ValueError, match="other choices for kind"):
        search(study_name="it")


def test_a_named_study_goes_on_with_other_bounds_and_says_so(search):
    search(study_name="it")
    with pytest.warns(UserWarning, match="high=1.* for x, not .*high=2.*It is continued"):
        assert len(search({**SPACE, "x": tune.uniform(0, 2)}, study_name="it").trials) == 2


def test_a_study_that_names_no_metric_is_continued_with_one_warning(search):
    study = optuna.create_study(storage=search.storage, study_name="optuna")
    asked = study.ask()
    asked.suggest_categorical("kind", [0, 1])
    study.tell(asked, asked.suggest_float("x", 0, 1))
    with pytest.warns(UserWarning, match=r"names no metric. It is continued with \['loss'\]"):
        search()
    assert len(search().trials) == 3


def score(config):
    return {"score": config["x"]}


@pytest.mark.usefixtures("session")
def test_max_after_min_maximises_and_can_be_restored(tmp_path, storage):
    class Interrupter(tune.Callback):
        def on_trial_complete(self, trials, **info):
            if len(trials) == 12:
                signal.raise_signal(signal.SIGINT)

    def run(mode, **options):
        searcher = OptunaSearch(storage=url, seed=0)
        options.update(search_alg=searcher, reuse_actors=True, max_concurrent_trials=1)
        return fit(score, {"x": tune.uniform(0, 1)}, metric="score", mode=mode, **options)

    url = f"sqlite:///{tmp_path}/studies.db"
    run("min", num_samples=2)
    with pytest.warns(UserWarning, match="optuna-2"):
        assert len(run("max", num_samples=21, name="it", callbacks=[Interrupter()])) == 12
    other = tune.TuneConfig(metric="score", mode="min", search_alg=OptunaSearch(storage=url))
    with pytest.raises(ValueError, match=r"is for .*'max'\), not .*'min'"):
        tune.Tuner.restore(storage / "it", score, tune_config=other).fit()

    results = tune.Tuner.restore(storage / "it", score).fit()
    assert sorted(result.config["x"] for result in list(results)[12:])[4] > 0.7
    study = optuna.load_study(study_name="optuna-2", storage=url)
    assert len(study.trials) == 21 and study.best_params == results.get_best_result().config
