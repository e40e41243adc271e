"""A stored Optuna study is continued only by the same search."""

import signal
import warnings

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


def test_a_named_study_goes_on_with_other_bounds_and_says_so(search):
    search(study_name="it")
    with pytest.warns(UserWarning, match="high=1.* for x, not .*high=2.*It is continued"):
        assert len(search({**SPACE, "x": tune.uniform(0, 2)}, study_name="it").trials) == 2


def test_a_study_that_names_no_metric_is_continued_with_one_warning(search):
    study = optuna.create_study(storage=search.storage, study_name="optuna")
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 1)
    with pytest.warns(UserWarning, match=r"names no metric. It is continued with \['loss'\]"):
        search({"x": tune.uniform(0, 1)})
    assert len(search({"x": tune.uniform(0, 1)}).trials) == 3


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


def test_a_searcher_that_has_served_one_mode_refuses_the_other():
    searcher = OptunaSearch()
    for _ in range(2):
        searcher.set_search_properties("score", "min", {"x": tune.uniform(0, 1)})
    with pytest.raises(ValueError, match="with 'min', and this one has 'max'"):
        searcher.set_search_properties("score", "max", {"x": tune.uniform(0, 1)})
