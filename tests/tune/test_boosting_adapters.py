"""The callbacks for XGBoost and LightGBM, against the libraries' own results."""

import numpy as np
import pytest

from raylite import tune
from support.tuning import fit, history

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
from raylite.tune.integration.lightgbm import (  # noqa: E402
    TuneReportCheckpointCallback as LightReporter,
)
from raylite.tune.integration.xgboost import TuneReportCheckpointCallback as XReporter  # noqa: E402

pytestmark = pytest.mark.usefixtures("session")
X = np.random.default_rng(0).normal(size=(300, 4))
Y = X[:, 0] + np.random.default_rng(1).normal(size=300)


def compare(train, reporter, cases):
    """Return, for each case, what `train` gives by itself, and its result as a trial."""

    def trial(config):
        train(config["case"], [reporter(frequency=config["case"].get("frequency", 0))])

    options = {"reuse_actors": True, "max_concurrent_trials": 1}
    results = fit(trial, {"case": tune.grid_search(cases)}, **options)
    return [(train(case, []), result) for case, result in zip(cases, results, strict=True)]


def squared_error(predictions):
    return np.mean((predictions - Y[200:]) ** 2)


def test_xgboost_cv_reports_the_mean_and_the_deviation():
    def train(case, callbacks):
        params = {"eta": case["eta"], "nthread": 1}
        return xgboost.cv(params, xgboost.DMatrix(X, Y), 5, nfold=2, callbacks=callbacks)

    for table, result in compare(train, XReporter, [{"eta": 0.001}, {"eta": 0.3}]):
        assert history(result, "test-rmse") == list(table["test-rmse-mean"])
        assert history(result, "test-rmse-std") == list(table["test-rmse-std"])


def test_xgboost_saves_its_final_model_with_that_models_metrics():
    def train(case, callbacks):
        if "save_best" in case:
            callbacks.insert(
                0, xgboost.callback.EarlyStopping(rounds=3, save_best=case["save_best"])
            )
        return xgboost.train(
            {"nthread": 1},
            xgboost.DMatrix(X[:200], Y[:200]),
            case.get("rounds", 100),
            evals=[(xgboost.DMatrix(X[200:], Y[200:]), "test")],
            early_stopping_rounds=case.get("patience"),
            callbacks=callbacks,
            verbose_eval=False,
        )

    cases = [{"rounds": 4}, {"patience": 3}, {"save_best": False}, {"save_best": True}]
    cases += [{**case, "frequency": 1} for case in cases]
    for expected, result in compare(train, XReporter, cases):
        model = XReporter.get_model(result.checkpoint)
        assert model.num_boosted_rounds() == expected.num_boosted_rounds() < 100
        error = squared_error(model.predict(xgboost.DMatrix(X[200:])))
        assert result.metrics["test-rmse"] == pytest.approx(error**0.5)


def light_train(case, callbacks):
    params = {"verbose": -1, "num_threads": 1, "metric": "l2", **case.get("params", {})}
    if "patience" in case:
        callbacks.append(lightgbm.early_stopping(case["patience"], verbose=False))
    rounds = case.get("rounds", 500)
    if case.get("is_cv"):
        options = {"nfold": 2, "stratified": False, "return_cvbooster": True}
        return lightgbm.cv(params, lightgbm.Dataset(X, Y), rounds, callbacks=callbacks, **options)
    data, test = lightgbm.Dataset(X[:200], Y[:200]), lightgbm.Dataset(X[200:], Y[200:])
    return lightgbm.train(params, data, rounds, [test], ["test"], callbacks=callbacks)


def test_lightgbm_saves_the_model_that_train_returns_with_its_metrics():
    cases = [{"rounds": 4}, {"patience": 3}, {"params": {"early_stopping_round": 3}}]
    cases += [{"patience": 99, "rounds": 4}, {"patience": 99, "rounds": 60}]
    cases += [{"patience": 3, "frequency": 1}]
    for expected, result in compare(light_train, LightReporter, cases):
        model = LightReporter.get_model(result.checkpoint)
        assert model.num_trees() == expected.num_trees() < 60
        assert result.metrics["test-l2"] == pytest.approx(squared_error(model.predict(X[200:])))
        assert expected.num_trees() != 4 or result.metrics["training_iteration"] == 4


def test_lightgbm_cv_saves_its_folds():
    cases = [{"is_cv": True, "rounds": 4}, {"is_cv": True, "patience": 3}]
    for table, result in compare(light_train, LightReporter, cases):
        assert result.metrics["valid-l2-mean"] == table["valid l2-mean"][-1]
        assert result.metrics["valid-l2-stdv"] == table["valid l2-stdv"][-1]
        trees = LightReporter.get_model(result.checkpoint).num_trees()
        assert trees == [len(table["valid l2-mean"])] * 2


def test_lightgbms_final_models_come_before_the_trials_own_report():
    def train(config):
        reporter = LightReporter()
        trees = [light_train({"patience": n}, [reporter]).num_trees() for n in (1, 30)]
        return {"trees": trees}

    result = fit(train)[0]
    saved = [LightReporter.get_model(each).num_trees() for each, _ in result.best_checkpoints]
    assert saved == result.metrics["trees"]
