"""`raylite drain` removes a node and loses nothing."""

import asyncio

import numpy as np
import pytest

import raylite as ray
from api.support import Counter, call
from raylite import exceptions
from support import PATIENCE_S, has_exited, wait_until
from support.placing import LARGE, here, on, start_nodes


@pytest.fixture
def drain(cluster, start_python):
    def drain(node, *flags):
        folder = node.get_session_dir_path().rpartition("/")[0]
        where = "--address", cluster.address, "--temp-dir", folder
        return start_python("-m", "raylite", "drain", node.node_id[:12], *where, *flags)

    return drain


def is_draining(node):
    return any(each["IsDraining"] for each in ray.nodes() if each["NodeID"] == node.node_id)


def test_running_work_finishes_and_every_object_survives(cluster, drain, gate, attempts):
    leaver, other = start_nodes(cluster, {}, {})

    def make():
        attempts.add()
        return [ray.put(7), ray.put(np.ones(LARGE)), ray.put([ray.put(np.full(LARGE, 2))])]

    once = on(leaver, max_retries=0)
    small, large, nested = ray.get(once.remote(make))
    result = once.remote(np.full, LARGE, 3)
    running = once.remote(lambda: gate.hold(np.full(LARGE, 4)))
    holder = on(other, Counter).remote([large])
    mover = on(leaver, Counter, soft=True, max_restarts=1).remote()
    assert ray.get(mover.call.remote(here)) == leaver.node_id
    gate.wait_for_arrivals()

    command = drain(leaver)
    wait_until(lambda: is_draining(leaver))
    del large
    gate.open()
    command.finish()
    wait_until(lambda: has_exited(leaver.pid))

    assert ray.get(small) == 7 and attempts.count == 1
    assert ray.get(ray.get(holder.add.remote([]))[0]).sum() == LARGE
    arrays = ray.get([ray.get(nested)[0], result, running])
    assert [array.mean() for array in arrays] == [2, 3, 4]
    assert ray.get(mover.call.remote(here)) == other.node_id


def test_a_bundle_serves_a_task_that_the_drain_indirectly_waits_for(cluster, drain, gate):
    leaver, other = start_nodes(cluster, {"num_cpus": 2, "resources": {"disk": 1}}, {})
    group = ray.util.placement_group([{"CPU": 1, "disk": 1}])
    ray.get(group.ready())
    late = call.options(placement_group=group).remote(abs, on(other).remote(gate.hold, -1))
    waiting = on(leaver).remote(lambda box: (gate.arrivals.add(), ray.get(box[0]))[1], [late])
    gate.wait_for_arrivals(2)
    command = drain(leaver)
    wait_until(lambda: is_draining(leaver))
    gate.open()
    assert ray.get(waiting, timeout=PATIENCE_S) == 1
    command.finish()
    ray.util.remove_placement_group(group)


def test_an_actor_that_cannot_restart_is_named_and_needs_force(cluster, drain):
    (node,) = start_nodes(cluster, {})
    actor = on(node, Counter, name="precious").remote()
    assert ray.get(actor.add.remote()) == 1
    refused = drain(node).finish(1)
    assert "precious" in refused.stderr and "--force" in refused.stderr
    assert ray.get(actor.add.remote()) == 2 and not is_draining(node)

    drain(node, "--force").finish()
    with pytest.raises(exceptions.ActorDiedError):
        ray.get(actor.add.remote())


def test_the_head_is_not_drained(cluster, drain):
    start_nodes(cluster)
    assert "It is the head" in drain(cluster.head_node).finish(1).stderr


def test_a_call_that_waits_for_a_later_one_does_not_hold_up_a_drain(cluster, drain, gate):
    leaver, _ = start_nodes(cluster, {}, {})

    @ray.remote(max_restarts=1)
    class Mailbox:
        def __init__(self):
            self.items = asyncio.Queue()

        async def put(self, item):
            self.items.put_nowait(item)

        async def get(self):
            gate.arrivals.add()
            return await self.items.get()

    mailbox = on(leaver, Mailbox, soft=True).remote()
    got = mailbox.get.remote()
    gate.wait_for_arrivals()
    command = drain(leaver)
    wait_until(lambda: is_draining(leaver))
    mailbox.put.remote(7)
    assert ray.get(got) == 7
    command.finish()


def test_a_task_may_start_a_child_that_only_its_draining_node_can_run(cluster, drain, gate):
    leaver, _ = start_nodes(cluster, {"resources": {"rare": 1}}, {})
    child = call.options(resources={"rare": 1})
    parent = on(leaver).remote(lambda: gate.hold() or ray.get(child.remote(here)))
    gate.wait_for_arrivals()
    command = drain(leaver)
    wait_until(lambda: is_draining(leaver))
    gate.open()
    assert ray.get(parent) == leaver.node_id
    command.finish()
