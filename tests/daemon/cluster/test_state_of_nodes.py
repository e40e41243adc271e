"""The state of a cluster: each attempt and actor once, whichever nodes it involved."""

import os
import signal

import pytest

import raylite as ray
from raylite.util import state
from raylite.util.state.exception import DataSourceUnavailable
from support import wait_until


def test_remote_work_is_listed_once_and_a_silent_or_dead_node_is_named(cluster, gate, run_script):
    cluster.add_node(num_cpus=1, resources={"near": 1})
    ray.init(cluster.address)
    far = cluster.add_node(num_cpus=1, resources={"far": 2})

    @ray.remote(resources={"far": 1})
    def there():
        return ray.get_runtime_context().get_node_id(), ray._client.runtime.current.node["pid"]

    @ray.remote(resources={"far": 1}, num_cpus=0)
    class Waiter:
        def hold(self):
            gate.hold()

    parent = ray.remote(lambda: ray.get(there.remote())).options(resources={"near": 1}).remote()
    far_id, daemon_pid = ray.get(parent)
    (row,) = state.list_tasks(filters=[("name", "=", "there")])
    assert (row.node_id, row.parent_task_id) == (far_id, parent.hex())

    waiter = Waiter.remote()
    calls = [waiter.hold.remote() for _ in range(3)]
    gate.wait_for_arrivals()
    wait_until(lambda: state.list_actors()[0].pending_calls == 2)
    (actor,) = state.list_actors()
    assert (actor.state, actor.node_id) == ("ALIVE", far_id)
    summary = state.summarize_tasks()["cluster"]["summary"]
    assert summary["Waiter.hold"]["state_counts"] == {"RUNNING": 1, "SUBMITTED_TO_WORKER": 2}
    assert summary["there"]["state_counts"] == {"FINISHED": 1}
    assert len({event["pid"] for event in ray.timeline()}) == 2

    run_script(f"ray.init({cluster.address!r}); ray.shutdown()")
    with pytest.raises(AssertionError):
        run_script(f"ray.init({cluster.address!r}); 1 / 0")
    jobs = state.list_jobs()
    assert [job.status for job in jobs] == ["RUNNING", "FAILED", "SUCCEEDED"]
    assert jobs[1].message == "Its driver raised ZeroDivisionError."

    os.kill(daemon_pid, signal.SIGSTOP)
    try:
        with pytest.raises(DataSourceUnavailable, match=f"{far_id[:8]}.* did not answer in 0.5 s"):
            state.list_tasks(timeout=0.5)
        with pytest.warns(UserWarning, match="incomplete"):
            rows = state.list_tasks(timeout=0.5, raise_on_missing_output=False)
        assert len(rows.gaps) == 1 and parent.hex() in [row.task_id for row in rows]
    finally:
        cluster.remove_node(far, allow_graceful=False)
    ray.wait(calls, num_returns=3)
    assert state.get_node(far_id).state == "DEAD"
    assert "its node died" in state.get_actor(actor.actor_id).death_cause["error_message"]
    assert state.get_task(calls[0]).error_type == "ACTOR_DIED"
    (problem,) = state.list_problems(filters=[("kind", "=", "node")])
    assert far_id[:8] in problem.message
    del parent, waiter, calls
