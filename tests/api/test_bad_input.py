"""Misuse raises at the call, with the class that Ray raises."""

import asyncio
import functools
import threading

import pytest

from api.engine import ray
from api.support import (
    Counter,
    call,
    echo,
    fail,
)

pytestmark = pytest.mark.usefixtures("cluster")

MISUSE_OF_A_REF = {
    "get a value": (ValueError, lambda ref: ray.get(1)),
    "get a tuple": (ValueError, lambda ref: ray.get((ref,))),
    "get a list with a value": (TypeError, lambda ref: ray.get([ref, 1])),
    "get a nested list": (TypeError, lambda ref: ray.get([[ref]])),
    "get with a positional timeout": (TypeError, lambda ref: ray.get(ref, 1)),
    "put a ref": (TypeError, lambda ref: ray.put(ref)),
    "wait for a bare ref": (TypeError, lambda ref: ray.wait(ref)),
    "wait for a tuple": (TypeError, lambda ref: ray.wait((ref,))),
    "wait for a value": (TypeError, lambda ref: ray.wait([1])),
    "wait for duplicates": (ValueError, lambda ref: ray.wait([ref, ref])),
    "wait for none": (ValueError, lambda ref: ray.wait([ref], num_returns=0)),
    "wait for too many": (ValueError, lambda ref: ray.wait([ref], num_returns=2)),
    "wait a negative time": (ValueError, lambda ref: ray.wait([ref], timeout=-1)),
    "cancel a list": (TypeError, lambda ref: ray.cancel([ref])),
    "kill a ref": (ValueError, lambda ref: ray.kill(ref)),
}

MISUSE = {
    "call a remote function": (TypeError, lambda: echo(1)),
    "call an actor class": (TypeError, lambda: Counter()),
    "subclass an actor class": (TypeError, lambda: type("Child", (Counter,), {})),
    "make a remote function remote": (TypeError, lambda: ray.remote(echo)),
    "make a partial remote": (TypeError, lambda: ray.remote(functools.partial(pow, 2))),
    "submit a coroutine function": (ValueError, lambda: ray.remote(asyncio.sleep).remote(0)),
    "decorate with an unknown option": (ValueError, lambda: ray.remote(num_cpu=1)(fail)),
    "get an unknown actor": (ValueError, lambda: ray.get_actor("nobody")),
    "get an actor without a name": (ValueError, lambda: ray.get_actor("")),
    "get an actor by number": (TypeError, lambda: ray.get_actor(1)),
    "exit an actor from the driver": (TypeError, lambda: ray.actor.exit_actor()),
    "exit an actor from a task": (
        TypeError,
        lambda: ray.get(call.remote(lambda: ray.actor.exit_actor())),
    ),
    "init twice": (RuntimeError, lambda: ray.init()),
}

BAD_OPTIONS = [
    (ValueError, {"num_cpu": 1}),
    (ValueError, {"num_cpus": -1}),
    (ValueError, {"num_cpus": 0.00001}),
    (TypeError, {"num_cpus": "1"}),
    (ValueError, {"num_gpus": 1.5}),
    (ValueError, {"memory": -1}),
    (TypeError, {"resources": ["widget"]}),
    (ValueError, {"resources": {"CPU": 1}}),
    (ValueError, {"resources": {"widget": -1}}),
    (TypeError, {"resources": {"widget": "1"}}),
    (TypeError, {"name": 1}),
    (TypeError, {"runtime_env": {"env_vars": {"LEVEL": 1}}}),
]

BAD_TASK_OPTIONS = [
    (ValueError, {"num_returns": -1}),
    (TypeError, {"num_returns": 1.5}),
    (ValueError, {"max_retries": -2}),
    (TypeError, {"retry_exceptions": KeyError}),
    (ValueError, {"retry_exceptions": [1]}),
    (ValueError, {"max_calls": 1}),  # Only the decorator may set it.
    (ValueError, {"max_restarts": 1}),
]

BAD_ACTOR_OPTIONS = [
    (ValueError, {"max_restarts": -2}),
    (ValueError, {"max_task_retries": -2}),
    (ValueError, {"max_concurrency": -1}),
    (ValueError, {"lifetime": "forever"}),
    (ValueError, {"get_if_exists": True}),
    (ValueError, {"name": ""}),
    (ValueError, {"namespace": ""}),
    (ValueError, {"max_retries": 1}),
]

BAD_ARGUMENTS = [((), {}), ((1, 2), {}), ((1,), {"unknown": 2}), ((1,), {"only": 2})]


@pytest.mark.parametrize("case", MISUSE_OF_A_REF)
def test_misuse_of_a_ref(case):
    error, misuse = MISUSE_OF_A_REF[case]
    ref = ray.put(1)
    with pytest.raises(error):
        misuse(ref)


@pytest.mark.parametrize("case", MISUSE)
def test_misuse(case):
    error, misuse = MISUSE[case]
    with pytest.raises(error):
        misuse()


@pytest.mark.parametrize(("error", "options"), BAD_OPTIONS + BAD_TASK_OPTIONS, ids=str)
def test_bad_task_option(error, options):
    with pytest.raises(error):
        echo.options(**options).remote(1)


@pytest.mark.parametrize(("error", "options"), BAD_OPTIONS + BAD_ACTOR_OPTIONS, ids=str)
def test_bad_actor_option(error, options):
    with pytest.raises(error):
        Counter.options(**options).remote()


def test_wrong_signature_raises_at_the_call():
    @ray.remote
    def task(only):
        pass

    @ray.remote
    class Strict:
        def __init__(self, only):
            pass

        def method(self, only):
            pass

        @staticmethod
        def static(only):
            pass

    actor = Strict.remote(1)
    travelled = ray.get(echo.remote(actor))
    for target in (task, Strict, actor.method, actor.static, travelled.method):
        for args, kwargs in BAD_ARGUMENTS:
            with pytest.raises(TypeError):
                target.remote(*args, **kwargs)


def test_missing_keyword_only_argument_raises_at_the_call():
    task = ray.remote(lambda *, required: required)
    with pytest.raises(TypeError):
        task.remote()
    with pytest.raises(TypeError):
        task.remote(1)


def test_misuse_of_a_handle_leaves_the_actor_usable():
    counter = Counter.remote()
    with pytest.raises(TypeError):
        counter.add(1)
    with pytest.raises(AttributeError):
        counter.subtract.remote()
    with pytest.raises(AttributeError):
        _ = counter.count
    with pytest.raises(ValueError):
        counter.add.options(num_returns=-1).remote()
    with pytest.raises(TypeError):
        counter.add.remote(threading.Lock())
    assert ray.get(counter.add.remote()) == 1


def test_actor_call_cannot_be_cancelled_by_force(gate):
    counter = Counter.remote()
    with pytest.raises(ValueError):
        ray.cancel(counter.call.remote(gate.hold), force=True)


@pytest.mark.parametrize(
    "send", [ray.put, echo.remote, Counter.remote], ids=["put", "task", "actor"]
)
def test_unpicklable_value_names_the_offending_member(send):
    class Settings:
        def __init__(self):
            self.retries = 3
            self.guard_of_the_cache = threading.Lock()

    with pytest.raises(TypeError, match="guard_of_the_cache"):
        send(Settings())


def test_unpicklable_closure_names_the_offending_variable():
    guard_of_the_cache = threading.Lock()
    with pytest.raises(TypeError, match="guard_of_the_cache"):
        ray.remote(lambda: guard_of_the_cache.locked()).remote()
