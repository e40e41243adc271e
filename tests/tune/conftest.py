"""Tests here share their module's session, and keep experiments in their own folder."""

import gc

import cloudpickle
import pytest

import raylite
from support import leaks


@pytest.fixture(scope="module")
def session(module_leaks_nothing):
    raylite.init("local", num_cpus=2, num_gpus=1, resources={"licence": 1})
    yield
    try:
        gc.collect()
        leaks.check_daemon_is_empty()
    finally:
        raylite.shutdown()


@pytest.fixture(scope="module", autouse=True)
def trials_do_not_import_the_tests(request):
    """Otherwise each one would take a second to import pytest."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture(autouse=True)
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLITE_STORAGE_PATH", str(tmp_path / "results"))
    return tmp_path / "results"
