"""The methods that every actor has: `__ray_ready__`, `__ray_call__` and `__ray_terminate__`."""

import os

import pytest

from api.engine import ray
from api.support import has_exited, wait_until

pytestmark = pytest.mark.usefixtures("cluster")


class Plain:
    def __init__(self, start):
        self.value = 10 // start


class Async(Plain):
    async def unused(self):
        pass


@pytest.mark.parametrize(("cls", "concurrency"), [(Plain, 1), (Plain, 2), (Async, 2)])
def test_ready_call_and_terminate(cls, concurrency):
    actor = ray.remote(cls).options(max_concurrency=concurrency, max_restarts=1).remote(2)
    assert ray.get(actor.__ray_ready__.remote()) is True
    add = actor.__ray_call__.remote(lambda self, a, b: self.value + a + b, ray.put(1), b=2)
    assert ray.get(add) == 8
    pid = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(actor.__ray_terminate__.remote())
    wait_until(lambda: has_exited(pid))
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(actor.__ray_ready__.remote())


def test_ready_reports_a_failed_constructor():
    with pytest.raises(ray.exceptions.ActorDiedError, match="ZeroDivisionError"):
        ray.get(ray.remote(Plain).remote(0).__ray_ready__.remote())
