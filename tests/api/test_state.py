"""The state API's answers, where they are Ray's. Ray needs its dashboard for them, and time."""

import importlib

import pytest

from api.engine import ray
from support import wait_until

state = importlib.import_module(f"{ray.__name__}.util.state")


@pytest.fixture(scope="module", autouse=True)
def session():
    ray.init(num_cpus=2, namespace="seen", include_dashboard=ray.__name__ == "ray")
    yield
    ray.shutdown()


def tasks_in(wanted, name, key="name"):
    filters = [(key, "=", name), ("state", "=", wanted)]
    return wait_until(lambda: state.list_tasks(filters=filters, detail=True))


def test_tasks_pass_through_rays_states(gate):
    held = ray.remote(lambda: gate.hold()).options(name="held").remote()
    after = ray.remote(lambda _: 1).options(name="after").remote(held)
    gate.wait_for_arrivals()
    assert tasks_in("RUNNING", "held")[0].type == "NORMAL_TASK"
    assert tasks_in("PENDING_ARGS_AVAIL", "after")[0].worker_pid is None
    gate.open()
    ray.get(after)
    (task,) = tasks_in("FINISHED", "held")
    context = ray.get_runtime_context()
    assert (task["job_id"], task.node_id) == (context.get_job_id(), context.get_node_id())
    assert task.creation_time_ms <= task.start_time_ms <= task.end_time_ms
    assert state.get_task(task.task_id).name == "held"


def test_each_failed_attempt_is_listed_with_its_error():
    @ray.remote(max_retries=1, retry_exceptions=True)
    def spoilt():
        raise ValueError("the milk")

    with pytest.raises(ValueError):
        ray.get(spoilt.remote())
    wait_until(lambda: len(tasks_in("FAILED", "spoilt")) == 2)
    attempts = tasks_in("FAILED", "spoilt")
    assert sorted(each.attempt_number for each in attempts) == [0, 1]
    assert {each.error_type for each in attempts} == {"TASK_EXECUTION_EXCEPTION"}
    assert all("the milk" in each.error_message for each in attempts)
    summaries = state.summarize_tasks()["cluster"]["summary"].values()
    (summary,) = (each for each in summaries if each["func_or_class_name"].endswith("spoilt"))
    assert summary["state_counts"] == {"FAILED": 2}


def test_actors_are_listed_alive_and_dead():
    @ray.remote
    class Lamp:
        def ids(self):
            context = ray.get_runtime_context()
            return context.get_actor_id(), context.get_worker_id()

    lamp = Lamp.options(name="hall").remote()
    actor_id, worker_id = ray.get(lamp.ids.remote())
    (row,) = state.list_actors(filters=[("state", "=", "alive")])
    assert (row.actor_id, row.name, row.ray_namespace) == (actor_id, "hall", "seen")
    assert state.get_worker(worker_id).pid == row.pid
    (constructor,) = tasks_in("FINISHED", "Lamp.__init__", "func_or_class_name")
    assert constructor.type == "ACTOR_CREATION_TASK"
    assert tasks_in("FINISHED", "Lamp.ids")[0].actor_id == actor_id
    ray.kill(lamp)
    wait_until(lambda: state.get_actor(actor_id).state == "DEAD")
    (summary,) = state.summarize_actors()["cluster"]["summary"].values()
    assert summary["state_counts"] == {"DEAD": 1}


def test_nodes_jobs_groups_and_objects():
    context = ray.get_runtime_context()
    (node,) = state.list_nodes()
    assert (node.node_id, node.state, node.is_head_node) == (context.get_node_id(), "ALIVE", True)
    assert node.resources_total["CPU"] == 2
    (job,) = state.list_jobs()
    assert (job.job_id, job.type, job.status) == (context.get_job_id(), "DRIVER", "RUNNING")

    group = ray.util.placement_group([{"CPU": 1}], name="pair")
    ray.get(group.ready())
    row = state.get_placement_group(group.id.hex())
    assert (row.name, row.state, row.bundles[0]["node_id"]) == ("pair", "CREATED", node.node_id)
    ray.util.remove_placement_group(group)

    ref = ray.put(bytes(1 << 20))
    (row,) = state.get_objects(ref.hex())
    assert 1 << 20 <= row.object_size < 2 << 20
    assert row.reference_type == "LOCAL_REFERENCE"
    assert state.summarize_objects()["cluster"]["total_size_mb"] >= 1
