"""Tests here share their module's session, and keep runs in their own folder."""

import gc

import cloudpickle
import pytest

import raylite
from support import leaks


@pytest.fixture(scope="module")
def session(module_leaks_nothing):
    raylite.init("local", num_cpus=3, num_gpus=4)
    yield
    try:
        gc.collect()
        leaks.check_daemon_is_empty()
    finally:
        raylite.shutdown()


@pytest.fixture(scope="module", autouse=True)
def workers_do_not_import_the_tests(request):
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture(autouse=True)
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLITE_STORAGE_PATH", str(tmp_path / "results"))
    return tmp_path / "results"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_COLLECTIVE_WARN_INTERVAL_S", "0.5")
