"""Waiting for a value that is on another node, or that is being rebuilt, blocks nothing else."""

import asyncio

import numpy as np
import psutil
import pytest

import raylite as ray
from api.support import call, echo
from raylite import exceptions
from support import GLANCE_S, PATIENCE_S
from support.leaks import daemon_counts
from support.placing import LARGE, kill_node, on, start_nodes


@pytest.fixture
def rebuilding(cluster, gate, attempts):
    """A ref that has been ready, whose value is lost, and comes back once the gate opens."""

    def make():
        return gate.hold(np.ones(LARGE)) if attempts.add() > 1 else np.ones(LARGE)

    (node,) = start_nodes(cluster, {})
    refs = [call.remote(make)]
    ray.wait(refs, fetch_local=False)
    kill_node(cluster, node)
    cluster.add_node(num_cpus=2)
    return refs.pop


def test_await_leaves_the_event_loop_free(rebuilding, gate):
    async def main(ref):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(ref, GLANCE_S)
        assert await echo.remote(1) == 1
        gate.open()
        return (await ref).sum()

    assert asyncio.run(main(rebuilding())) == LARGE


def test_a_slow_future_delays_no_other(rebuilding, gate):
    slow = rebuilding().future()
    gate.wait_for_arrivals()
    assert echo.remote(np.ones(LARGE)).future().result(PATIENCE_S).sum() == LARGE
    assert not slow.done()
    gate.open()
    assert slow.result(PATIENCE_S).sum() == LARGE


def test_get_times_out_while_a_copy_does_not_come(cluster):
    (node,) = start_nodes(cluster, {})
    ref = on(node).remote(np.ones, LARGE)
    ray.wait([ref], fetch_local=False)
    daemon = psutil.Process(node.pid)
    daemon.suspend()
    try:
        with pytest.raises(exceptions.GetTimeoutError):
            ray.get(ref, timeout=0.01)
        assert ray.wait([ref], timeout=0.01) == ([], [ref])
        assert ray.wait([ref], timeout=0, fetch_local=False) == ([ref], [])
    finally:
        daemon.resume()
    assert ray.get(ref).sum() == LARGE


def test_wait_copies_a_value_unless_told_not_to(cluster):
    (node,) = start_nodes(cluster, {})
    ref = on(node).remote(np.ones, LARGE)
    assert ray.wait([ref], fetch_local=False) == ([ref], [])
    assert daemon_counts()["blobs"] == 0
    assert ray.wait([ref]) == ([ref], [])
    assert daemon_counts()["blobs"] == 1
