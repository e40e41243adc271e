"""Starting and stopping the engine."""

import os
import shutil
import tempfile

import pytest

from api.engine import ray
from api.support import Counter, call, echo, has_exited, wait_until


@pytest.fixture(autouse=True)
def stopped_engine():
    yield
    ray.shutdown()


@pytest.fixture
def short_folder():
    """A folder whose path leaves room for the names of Unix sockets, unlike `tmp_path`."""
    folder = tempfile.mkdtemp()
    yield folder
    ray.shutdown()
    shutil.rmtree(folder)


def start(**options):
    return ray.init(num_cpus=1, include_dashboard=False, **options)


def test_nothing_is_running_before_init():
    ray.shutdown()
    for query in (ray.nodes, ray.cluster_resources, ray.available_resources):
        with pytest.raises(ray.exceptions.RaySystemError):
            query()
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (RuntimeError, {"num_cpu": 1}),
        (ValueError, {"num_cpus": -1}),
        (ValueError, {"num_cpus": 1.5}),
        (ValueError, {"object_store_memory": 1000}),
        (ValueError, {"_temp_dir": "relative"}),
    ],
    ids=str,
)
def test_bad_init_option(error, options):
    with pytest.raises(error):
        ray.init(include_dashboard=False, **options)
    assert not ray.is_initialized()


def test_context_describes_the_session_and_ends_it(short_folder):
    with start(_temp_dir=short_folder, _node_ip_address="127.0.0.1") as context:
        assert ray.is_initialized()
        [node] = ray.nodes()
        assert context.address_info["node_id"] == node["NodeID"]
        assert context.address_info["node_ip_address"] == node["NodeManagerAddress"]
        assert context.address_info["session_dir"].startswith(short_folder)
        assert not context.dashboard_url
    assert not ray.is_initialized()


def test_ignore_reinit_error_keeps_the_session():
    start()
    ref = ray.put("kept")
    ray.init(num_cpus=3, ignore_reinit_error=True)
    assert ray.get(ref) == "kept"
    assert ray.cluster_resources()["CPU"] == 1


def test_init_after_shutdown_starts_afresh():
    start(namespace="same")
    stale = echo.remote("old")
    counter = Counter.options(name="old", lifetime="detached").remote()
    pids = ray.get([call.remote(os.getpid), counter.call.remote(os.getpid)])
    ray.shutdown()
    assert not ray.is_initialized()
    wait_until(lambda: all(map(has_exited, pids)))

    start(namespace="same", resources={"fresh": 1})
    assert ray.get(echo.options(resources={"fresh": 1}).remote("new")) == "new"
    assert ray.get(Counter.remote().add.remote()) == 1
    with pytest.raises(ValueError):
        ray.get_actor("old")
    del stale, counter
    assert ray.get(ray.put("new")) == "new"


def test_workers_start_from_the_environment_of_init(monkeypatch):
    monkeypatch.setenv("INHERITED", "driver")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    start(num_gpus=2, runtime_env={"env_vars": {"COLOUR": "red"}})
    assert ray.get(call.remote(os.getenv, "INHERITED")) == "driver"
    assert ray.get(call.remote(os.getenv, "COLOUR")) == "red"
    assert ray.get(call.remote(os.getenv, "CUDA_VISIBLE_DEVICES")) == "4,7"
    with_gpus = call.options(num_gpus=2)
    assert ray.get(with_gpus.remote(os.getenv, "CUDA_VISIBLE_DEVICES")) in ("4,7", "7,4")
    assert ray.get(with_gpus.remote(lambda: sorted(ray.get_gpu_ids()))) == ["4", "7"]
