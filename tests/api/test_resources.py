"""Accounting for CPUs, GPUs, memory and custom resources."""

import os

import pytest

from api.engine import ray
from api.support import (
    RESOURCES,
    Counter,
    call,
    crash,
    echo,
    is_pending,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")

BOTH_DEVICES = [("0,1", [0, 1]), ("1,0", [1, 0])]


@pytest.fixture(autouse=True)
def idle_cluster(cluster):
    wait_until(lambda: available() == RESOURCES)


@pytest.fixture
def visible_gpus():
    return lambda: (os.environ.get("CUDA_VISIBLE_DEVICES"), ray.get_gpu_ids())


def available():
    return {name: amount for name, amount in ray.available_resources().items() if name in RESOURCES}


def test_cluster_resources_report_what_init_was_given():
    resources = ray.cluster_resources()
    assert resources.items() >= RESOURCES.items()
    assert resources["object_store_memory"] == 256 * 2**20
    assert resources["memory"] > 0
    assert {type(amount) for amount in resources.values()} == {float}


def test_nodes_describes_the_one_node():
    [node] = ray.nodes()
    assert node["Alive"] is True
    assert node["NodeID"] == ray.get_runtime_context().get_node_id()
    assert node["Resources"] == ray.cluster_resources()
    assert node["Resources"][f"node:{node['NodeManagerAddress']}"] == 1
    assert node["NodeManagerHostname"] == os.uname().nodename


def test_task_sees_the_same_cluster():
    assert ray.get(call.remote(lambda: ray.cluster_resources())) == ray.cluster_resources()


def test_running_task_takes_its_resources_and_exhausted_ones_are_not_listed(gate):
    ref = call.options(num_cpus=1.5, num_gpus=0.25, resources={"widget": 2}).remote(gate.hold)
    wait_until(lambda: available() == {"CPU": 2.5, "GPU": 1.75})
    assert ray.cluster_resources().items() >= RESOURCES.items()
    gate.open()
    ray.get(ref)
    wait_until(lambda: available() == RESOURCES)


@pytest.mark.parametrize(
    ("options", "fitting"),
    [
        ({}, 4),
        ({"num_cpus": 1.5}, 2),
        ({"num_cpus": 0.8}, 5),
        ({"num_gpus": 1}, 2),
        ({"num_gpus": 0.6}, 2),  # The two remainders of 0.4 are on different devices.
        ({"resources": {"widget": 0.6}}, 3),
    ],
    ids=str,
)
def test_only_the_tasks_that_fit_run_together(gate, options, fitting):
    refs = [call.options(**options).remote(gate.hold, 1) for _ in range(fitting + 1)]
    gate.wait_for_arrivals(fitting)
    assert is_pending(refs[-1])
    assert gate.arrivals.count == fitting
    gate.open()
    assert ray.get(refs) == [1] * (fitting + 1)


def test_memory_is_a_resource(gate):
    most_bytes = int(ray.cluster_resources()["memory"] * 0.6)
    holder = call.options(memory=most_bytes).remote(gate.hold, 1)
    gate.wait_for_arrivals()
    waiting = echo.options(memory=most_bytes).remote(2)
    assert is_pending(waiting)
    gate.open()
    assert ray.get([holder, waiting]) == [1, 2]


def test_task_without_cpus_runs_on_a_full_node(gate):
    holder = call.options(num_cpus=RESOURCES["CPU"]).remote(gate.hold)
    gate.wait_for_arrivals()
    assert ray.get(echo.options(num_cpus=0).remote(1)) == 1
    assert is_pending(holder)


def test_infeasible_task_waits_without_blocking_others():
    infeasible = echo.options(num_cpus=RESOURCES["CPU"] + 1).remote(1)
    assert ray.get(echo.remote(2)) == 2
    assert is_pending(infeasible)
    ray.cancel(infeasible)


def test_blocked_task_lends_its_cpus_only(gate):
    parent = call.options(num_cpus=2, num_gpus=1, resources={"widget": 1})
    ref = parent.remote(lambda: ray.get(call.options(num_cpus=0).remote(gate.hold, "child")))
    wait_until(lambda: available() == {"CPU": 4, "GPU": 1, "widget": 1})
    gate.open()
    assert ray.get(ref) == "child"


def test_crashed_task_returns_its_resources():
    greedy = call.options(num_gpus=2, resources={"widget": 2}, max_retries=0)
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(greedy.remote(crash))
    assert ray.get(greedy.remote(int)) == 0


def test_gpu_task_sees_its_devices(visible_gpus):
    assert ray.get(call.options(num_gpus=2).remote(visible_gpus)) in BOTH_DEVICES
    assert ray.get(call.options(num_gpus=0.5).remote(visible_gpus)) in [("0", [0]), ("1", [1])]


def test_no_devices_without_a_gpu_request(visible_gpus):
    ray.get(call.options(num_gpus=1).remote(visible_gpus))
    assert ray.get([call.remote(visible_gpus) for _ in range(8)]) == [(None, [])] * 8
    assert ray.get_gpu_ids() == []


@pytest.mark.parametrize(("share", "devices"), [(1, [0, 1]), (0.5, [0, 0, 1, 1])])
def test_concurrent_tasks_divide_the_devices(gate, share, devices):
    task = call.options(num_gpus=share)
    refs = [task.remote(lambda: gate.hold(ray.get_gpu_ids())) for _ in devices]
    gate.wait_for_arrivals(len(devices))
    gate.open()
    assert sorted(ray.get(refs)) == [[device] for device in devices]


def test_actor_holds_nothing_by_default():
    counter = Counter.remote()
    ray.get(counter.add.remote())
    assert ray.get(echo.options(num_cpus=RESOURCES["CPU"]).remote(1)) == 1
    assert ray.get(counter.add.remote()) == 2


def test_gpu_actor_holds_its_devices_and_one_cpu_until_it_dies(visible_gpus):
    counter = Counter.options(num_gpus=2).remote()
    assert ray.get(counter.call.remote(visible_gpus)) in BOTH_DEVICES
    wait_until(lambda: available() == {"CPU": 3, "widget": 2})
    ray.kill(counter)
    wait_until(lambda: available() == RESOURCES)


def test_actor_waits_for_resources():
    greedy = Counter.options(resources={"widget": 2})
    first = greedy.remote()
    ray.get(first.add.remote())
    second = greedy.remote(10)
    ref = second.add.remote()
    assert is_pending(ref)
    del first
    assert ray.get(ref) == 11
