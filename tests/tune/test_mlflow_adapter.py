"""What reaches a real MLflow store."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from raylite import tune
from raylite.tune.integration.mlflow import MLflowLoggerCallback, setup_mlflow
from support.cluster_fixtures import check_empty, cluster, folder  # noqa: F401
from support.tuning import fit, tuner

pytestmark = pytest.mark.skipif(find_spec("mlflow") is None, reason="needs mlflow")
ODD = ["acc@1", "acc#1", "acc_1", "", "/a", "a//b", "a/", "../a", "..a", "x" * 300, "x" * 301]


@pytest.fixture(autouse=True)
def private_mlflow(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)


def runs_in(path, name):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{path}")
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    return sorted(runs, key=lambda run: run.info.run_name)


@pytest.fixture
def closes_databases():
    """MLflow keeps each open for good, which would count as a leak."""
    yield
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    for engine in SqlAlchemyStore._engine_map.values():
        engine.dispose()


def test_any_name_and_value_is_logged_and_no_two_are_merged(start, tmp_path, closes_databases):
    def train(config):
        tune.report({"late@": np.float32(0.5), **{name: n for n, name in enumerate(ODD)}})
        tune.report({"late_": 1.5, "fine/name: 1": True})

    start()
    space = {"long": "y" * 9000, **{name: n for n, name in enumerate(ODD)}}
    callback = MLflowLoggerCallback(f"sqlite:///{tmp_path}/it.db", experiment_name="it")
    with pytest.warns(UserWarning) as warned:
        fit(train, space, callbacks=[callback])
    assert "In MLflow, 'acc@1' has the name 'acc_1_2'." in [str(each.message) for each in warned]
    (run,) = runs_in(tmp_path / "it.db", "it")
    metrics, params = dict(run.data.metrics), dict(run.data.params)
    assert [metrics.pop(name) for name in ("late_", "late__2", "fine/name: 1")] == [0.5, 1.5, 1]
    assert params.pop("long").startswith("y" * 500)
    assert sorted(metrics.values()) == [*range(len(ODD))] and metrics["acc_1"] == 2
    assert {name: int(value) for name, value in params.items()} == metrics


@pytest.mark.parametrize("given", [None, "sqlite:///mlflow.db"])
def test_trials_share_one_store_and_end_their_runs(given, start, tmp_path, closes_databases):
    def train(config):
        mlflow = setup_mlflow(config, tracking_uri=given)
        mlflow.log_metric("double", 2 * config["top@k"])
        mlflow.log_text("text", "note.txt")
        assert os.getcwd() == tune.get_context().get_trial_dir()
        tune.report({"k": config["top@k"]})
        assert config["top@k"] != 2

    start()
    space = {"top@k": tune.grid_search([1, 2, 3])}
    assert tuner(train, space, name="it", reuse_actors=True, stop={"k": 3}).fit().num_errors == 1
    runs = runs_in(tmp_path / "mlflow.db", "it")
    assert [(run.data.params, run.data.metrics, run.info.status) for run in runs] == [
        ({"top_k": str(k)}, {"double": 2 * k}, "FAILED" if k == 2 else "FINISHED")
        for k in (1, 2, 3)
    ]
    assert len(list(Path("mlruns").rglob("note.txt"))) == 3
    assert not list(Path("results").rglob("ml*"))


def test_a_trial_on_another_node_does_not_start_a_store_of_its_own(cluster):  # noqa: F811
    cluster.add_node(num_cpus=0)
    cluster.add_node(num_cpus=1)
    cluster.connect()
    (error,) = tuner(lambda config: setup_mlflow(config) and None).fit().errors
    assert "tracking_uri of a server" in str(error)
