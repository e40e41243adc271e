"""Runtime environments on nodes that share no files with the driver, or with each other."""

import os
import shutil
from pathlib import Path

import cloudpickle
import pytest

import raylite as ray
from raylite._protocol import requests
from raylite.exceptions import RuntimeEnvSetupError
from support import PATIENCE_S, wait_until
from support.projects import build_wheel, read_text, value_of, write_tree


@pytest.fixture(scope="module", autouse=True)
def workers_do_not_import_this_module(request):
    """A worker with a `working_dir` does not search the driver's own folder, which may be this."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@ray.remote(num_cpus=0, resources={"far": 0.1})
def far(function, *args):
    return function(*args)


@ray.remote(num_cpus=0, resources={"far": 0.1})
class Reader:
    def read(self):
        return read_text("name"), ray.get(far.remote(read_text, "name"))


def add_far_node(cluster, folder, name="far"):
    """It has a cache of its own."""
    return cluster.add_node(resources={"far": 1}, temp_dir=str(folder / name))


def test_files_and_wheels_reach_another_node(cluster, folder, tmp_path):
    cluster.add_node(num_cpus=0)
    add_far_node(cluster, folder)
    large = os.urandom(3 << 20)
    runtime_env = {
        "working_dir": write_tree(tmp_path / "gone/project", {"large": large}),
        "py_modules": [build_wheel(tmp_path / "gone", "rl_tool")],
        "config": {"eager_install": False},
    }
    ray.init(cluster.address, runtime_env=runtime_env)
    shutil.rmtree(tmp_path / "gone")
    found = far.remote(lambda: (Path("large").read_bytes(), value_of("rl_tool"), os.getcwd()))
    data, value, cwd = ray.get(found, timeout=PATIENCE_S)
    assert (data, value) == (large, "1.0") and cwd.startswith(f"{folder}/far/")
    assert not list(folder.glob("raylite-*/runtime-envs-*"))


def test_failure_on_another_node_reaches_tasks_and_actors(cluster, folder):
    cluster.add_node()
    node = add_far_node(cluster, folder)
    cluster.connect()
    broken = {"runtime_env": {"py_executable": "false"}}
    refs = [far.options(**broken).remote(int) for _ in range(20)]
    refs.append(Reader.options(**broken, max_restarts=-1).remote().read.remote())
    while refs:
        with pytest.raises(RuntimeEnvSetupError, match=node.node_id[:8]):
            ray.get(refs.pop(), timeout=PATIENCE_S)


def test_detached_actor_keeps_its_files_past_its_job_and_the_head(cluster, folder, tmp_path):
    settings = {"num_cpus": 0, "state_dir": str(tmp_path / "state")}
    head = cluster.add_node(**settings)
    first = add_far_node(cluster, folder)

    def start_job(name):
        runtime_env = {"working_dir": write_tree(tmp_path / name, {"name": name})}
        ray.init(cluster.address, namespace="shared", runtime_env=runtime_env)
        shutil.rmtree(tmp_path / name)
        return ray.get_runtime_context().runtime_env["working_dir"]

    def is_gone(uri):
        digest = uri.split("/")[2]
        return not ray._client.runtime.current.client.request(
            requests.KeepPackage("no job", digest)
        )

    kept = start_job("kept")
    options = {"name": "reader", "lifetime": "detached", "max_restarts": -1, "max_task_retries": -1}
    assert ray.get(Reader.options(**options).remote().read.remote()) == ("kept", "kept")
    ray.shutdown()
    dropped = start_job("dropped")
    ray.shutdown()
    cluster.connect()
    wait_until(lambda: is_gone(dropped))
    ray.shutdown()

    cluster.remove_node(first)
    port = int(cluster.address.rpartition(":")[2])
    cluster.remove_node(head, allow_graceful=False)
    cluster.add_node(port=port, **settings)
    add_far_node(cluster, folder, "new")
    cluster.connect("shared")
    reader = ray.get_actor("reader")
    assert ray.get(reader.read.remote(), timeout=PATIENCE_S) == ("kept", "kept")
    ray.kill(reader)
    wait_until(lambda: is_gone(kept))
