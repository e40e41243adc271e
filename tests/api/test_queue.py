"""`util.queue.Queue`."""

import asyncio
import importlib
import queue as standard

import pytest

from api.engine import ENGINE, ray
from api.support import call, is_pending

module = importlib.import_module(f"{ENGINE}.util.queue")
Empty, Full, Queue = module.Empty, module.Full, module.Queue

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def shared(cluster):
    return Queue(maxsize=2)


@pytest.fixture
def queue(shared):
    yield shared
    shared.get_nowait_batch(shared.qsize())


def test_items_leave_in_order(queue):
    assert queue.empty() and not queue.full()
    queue.put(None)
    queue.put_nowait(ray.put("stored"))
    assert (len(queue), queue.size(), queue.empty(), queue.full()) == (2, 2, False, True)
    assert [queue.get(), queue.get_nowait()] == [None, "stored"]


@pytest.mark.parametrize("options", [{"block": False}, {"timeout": 0.02}], ids=str)
def test_giving_up_changes_nothing(queue, options):
    with pytest.raises(Empty):
        queue.get(**options)
    queue.put_nowait_batch([1, 2])
    with pytest.raises(Full):
        queue.put(3, **options)
    assert [queue.get(), queue.get(), queue.empty()] == [1, 2, True]


def test_errors_are_the_standard_ones(queue):
    assert issubclass(Empty, standard.Empty) and issubclass(Full, standard.Full)
    with pytest.raises(ValueError, match="non-negative"):
        queue.get(timeout=-1)
    with pytest.raises(TypeError):
        queue.put_nowait_batch(1)
    with pytest.raises(TypeError):
        queue.get_nowait_batch("1")
    with pytest.raises(ValueError):
        queue.get_nowait_batch(-1)


def test_batch_is_all_or_nothing(queue):
    queue.put(0)
    with pytest.raises(Full):
        queue.put_nowait_batch([1, 2])
    with pytest.raises(Empty):
        queue.get_nowait_batch(2)
    assert queue.get_nowait_batch(1) == [0]


def test_producer_waits_for_room(queue):
    producer = call.remote(lambda: [queue.put(n) for n in range(20)])
    assert queue.get() == 0 and is_pending(producer)
    assert [queue.get() for _ in range(19)] == list(range(1, 20))
    ray.get(producer)


def test_coroutines(queue):
    async def main():
        getter = asyncio.ensure_future(queue.get_async())
        await queue.put_async("item")
        assert await getter == "item"
        with pytest.raises(Empty):
            await queue.get_async(timeout=0.01)

    asyncio.run(main())


@pytest.mark.parametrize("force", [False, True])
def test_shutdown_ends_the_actor(force):
    queue = Queue(actor_options={"name": f"queue-{force}"})
    queue.put(1)
    actor = ray.get_actor(f"queue-{force}")
    queue.shutdown(force=force)
    assert queue.actor is None
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(actor.qsize.remote())
