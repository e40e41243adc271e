"""Objects live for exactly as long as something holds them."""

import pickle
import threading
import time

import numpy as np
import pytest

import raylite as ray
from api.support import Counter, call, echo
from raylite import exceptions
from support import leaks, wait_until


def blob_count():
    return leaks.daemon_counts()["blobs"]


def test_del_and_then_only_sleeping_frees_the_object(start, gate):
    start()

    def drop_and_sleep():
        big = ray.put(np.ones(2**20))
        view = ray.get(big)
        gate.hold()
        del big, view
        time.sleep(600)

    ref = call.remote(drop_and_sleep)
    gate.wait_for_arrivals()
    assert blob_count() == 1
    gate.open()
    wait_until(lambda: blob_count() == 0)
    ray.cancel(ref)


def test_more_releases_than_a_ring_holds_arrive_while_their_sender_sleeps(start):
    start()

    def drop_and_sleep():
        refs = [ray.put(index) for index in range(100_000)]
        ray.nodes()
        del refs
        time.sleep(600)

    ref = call.remote(drop_and_sleep)
    wait_until(lambda: leaks.daemon_counts()["objects"] > 1000)
    # Counting visits every object, and without a pause would leave the daemon no time to free any.
    wait_until(lambda: leaks.daemon_counts()["objects"] < 10 or time.sleep(0.2))
    ray.cancel(ref)


HOLDERS = {
    "ref": (lambda ref: ref, ray.get),
    "view": (lambda ref: ray.get(ref)[:], lambda view: view),
    "object": (lambda ref: ray.put([ref]), lambda outer: ray.get(ray.get(outer)[0])),
    "result": (lambda ref: echo.remote([ref]), lambda outer: ray.get(ray.get(outer)[0])),
    "actor": (lambda ref: Counter.remote([ref]), lambda a: ray.get(ray.get(a.add.remote([]))[0])),
    "function": (lambda ref: ray.remote(lambda: ray.get(ref)), lambda f: ray.get(f.remote())),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_each_kind_of_holder_keeps_an_object_and_then_lets_it_go(start, kind):
    start(object_store_memory=2**24)
    hold, read = HOLDERS[kind]
    holder = hold(ray.put(np.full(2**18, 7)))
    for value in range(8, 20):
        ray.get(ray.put(np.full(2**18, value)))
    assert (read(holder) == 7).all()
    assert blob_count() >= 1
    del holder
    wait_until(lambda: blob_count() == 0)


def test_a_release_that_crosses_a_new_reference_frees_nothing_live(start):
    start()
    actor = Counter.remote()

    def pass_around():
        for index in range(1000):
            # The only reference goes from this process to a result and back, again and again.
            outer = echo.remote([actor.call.remote(int, index)])
            inner = ray.get(outer)[0]
            del inner
            inner = ray.get(outer)[0]
            del outer
            assert ray.get(echo.remote(inner)) == index

    ray.get([call.remote(pass_around) for _ in range(2)])


def test_finalizers_may_call_raylite_in_the_middle_of_pickling(start):
    start()
    refs = []

    class Litter:
        def __del__(self):
            refs.append(echo.remote(ray.get(ray.put(len(refs) * [0] or bytes(200_000)))))

    class Littering:
        def __reduce__(self):
            Litter()
            return int, (7,)

    arguments = [["before", Littering(), bytes(size)] for size in (10, 200_000) * 20]
    results = [echo.remote(value) for value in arguments] + [ray.put(value) for value in arguments]
    assert ray.get(results) == [["before", 7, value[2]] for value in arguments] * 2
    assert ray.get(refs[:80]) == [bytes(200_000), *([0] * count for count in range(1, 80))]
    refs.clear()


def test_collections_that_call_raylite_may_strike_anywhere(run_script):
    run_script("""
        import gc
        from api.support import Counter, echo

        def strike(phase, _):
            if is_armed and phase == "stop":
                refs.append(actor.add.remote())

        ray.init(num_cpus=2)
        actor, refs, is_armed = Counter.remote(), [], True
        ray.get(actor.add.remote(0))
        gc.freeze()
        gc.set_threshold(3, 1, 1)
        gc.callbacks.append(strike)
        for index in range(200):
            value = {"key": [range(index), ray.put(index)], "blob": bytes(index * 1000)}
            assert ray.get(echo.remote(value)) == value
            assert echo.remote(index).future().result(60) == index
        is_armed = False
        assert len(refs) > 100
        assert len(set(ray.get(refs[:100]))) == 100
    """)


def test_refs_and_handles_from_an_earlier_session_say_so(start):
    start()
    ref, actor, view = ray.put(1), Counter.remote(), ray.get(ray.put(np.full(2**18, 7)))
    pickled = pickle.dumps(ref)
    ray.shutdown()
    start()
    fresh = ray.put(2)
    for use in (ray.get, echo.remote, lambda ref: ray.wait([ref]), lambda _: actor.add.remote()):
        with pytest.raises(ValueError, match=r"session that has been shut down.*Create it again"):
            use(ref)
    for lost in (pickle.loads(pickled), call.remote(lambda refs: ray.get(refs), [ref])):
        with pytest.raises(exceptions.ObjectLostError, match="has since ended"):
            ray.get(lost)
    with pytest.raises(exceptions.ActorDiedError, match="session or job has ended"):
        ray.get(call.remote(lambda: ray.get(actor.add.remote())))
    ray.cancel(ref)
    ray.kill(actor)
    assert "session that has ended" in ray.explain(ref)
    assert ray.get(fresh) == 2
    assert (view == 7).all()


def test_shutdown_wakes_threads_and_futures_that_wait(start, gate):
    start()
    ref, errors = call.remote(gate.hold), []

    def wait():
        try:
            ray.get(ref)
        except exceptions.RaySystemError as error:
            errors.append(str(error))

    threads = [threading.Thread(target=wait) for _ in range(3)]
    for thread in threads:
        thread.start()
    future = ref.future()
    gate.wait_for_arrivals()
    ray.shutdown()
    for thread in threads:
        thread.join()
    assert [*errors, str(future.exception(60))] == [
        "raylite was shut down. Call init() to start again."
    ] * 4
