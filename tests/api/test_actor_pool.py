"""`util.ActorPool`, `util.as_completed` and `util.map_unordered`."""

import itertools

import pytest

from api.engine import ray
from api.support import Counter, call, echo, fail

pytestmark = pytest.mark.usefixtures("cluster")


def run(actor, work):
    return actor.call.remote(*work)


def negate(actor, value):
    return actor.call.remote(int.__neg__, value)


@pytest.fixture(scope="module")
def actors(cluster):
    return [Counter.remote() for _ in range(2)]


@pytest.fixture
def pool(actors):
    return ray.util.ActorPool(actors)


def test_map_keeps_the_order_and_uses_every_actor(pool):
    assert list(pool.map(negate, range(9))) == [-n for n in range(9)]
    assert sorted(pool.map_unordered(negate, range(9))) == list(range(-8, 1))
    assert len(set(pool.map(lambda actor, _: echo.remote(repr(actor)), range(4)))) == 2
    assert not pool.has_next()
    with pytest.raises(StopIteration):
        pool.get_next()


def test_unordered_result_passes_a_slow_one(pool, gate):
    pool.submit(run, (gate.hold, "slow"))
    pool.submit(negate, 1)
    assert pool.get_next_unordered() == -1
    with pytest.raises(TimeoutError):
        pool.get_next_unordered(timeout=0.01)
    gate.open()
    assert pool.get_next_unordered() == "slow"


def test_timeout_keeps_or_drops_the_call(pool, gate):
    pool.submit(run, (gate.hold,))
    pool.submit(negate, 1)
    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0)
    with pytest.raises(TimeoutError, match="ignored"):
        pool.get_next(timeout=0, ignore_if_timedout=True)
    assert pool.get_next() == -1 and not pool.has_next()


def test_map_drops_what_was_not_taken(pool):
    for value in range(5):
        pool.submit(negate, value)
    assert list(pool.map(negate, [7, 8])) == [-7, -8]


def test_error_leaves_the_actor_in_the_pool(actors):
    pool = ray.util.ActorPool(actors[:1])
    pool.submit(run, (fail, KeyError("absent")))
    pool.submit(negate, 1)
    with pytest.raises(KeyError):
        pool.get_next()
    assert pool.get_next() == -1


def test_dead_actor_leaves_the_pool(actors):
    doomed = Counter.remote()
    ray.get(doomed.add.remote())
    ray.kill(doomed)
    pool = ray.util.ActorPool([doomed])
    pool.submit(negate, 1)
    pool.submit(negate, 2)
    with pytest.raises(ray.exceptions.ActorDiedError):
        pool.get_next()
    pool.push(actors[0])
    assert pool.get_next() == -2
    assert pool.pop_idle() == actors[0] and pool.pop_idle() is None


def test_actor_is_busy_until_its_result_is_taken(actors):
    pool = ray.util.ActorPool(actors[:1])
    assert pool.has_free()
    pool.submit(negate, 1)
    assert not pool.has_free() and pool.pop_idle() is None
    with pytest.raises(ValueError, match="already belongs"):
        pool.push(actors[0])
    pool.get_next()
    assert pool.has_free()


def test_call_with_several_results(pool):
    def split(actor, value):
        return actor.call.options(num_returns=2).remote(divmod, value, 3)

    assert list(pool.map(split, [4, 8, 9])) == [[1, 1], [2, 2], [3, 0]]


def test_as_completed_yields_what_is_ready_first(gate):
    refs = [call.remote(gate.hold, "slow"), echo.remote("quick")]
    results = ray.util.as_completed(refs, chunk_size=1)
    assert next(results) == "quick"
    gate.open()
    assert list(results) == ["slow"]
    assert set(ray.util.as_completed(refs, yield_obj_refs=True)) == set(refs)


def test_map_unordered_bounds_what_it_reads():
    assert sorted(ray.util.map_unordered(echo, range(25))) == list(range(25))
    source = itertools.count()
    next(ray.util.map_unordered(echo, source, backpressure_size=4, chunk_size=2))
    assert next(source) <= 8


@pytest.mark.parametrize("options", [{"chunk_size": 0}, {"num_returns": 1}], ids=str)
def test_bad_chunks_are_refused(options):
    with pytest.raises(ValueError):
        list(ray.util.as_completed([echo.remote(1)], **options))
    with pytest.raises(ValueError):
        list(ray.util.map_unordered(echo, [1], **options))
