"""Exceptions and arguments that pickle handles badly, from one end to the other."""

import errno
import subprocess
import threading
from dataclasses import dataclass

import pytest

import raylite as ray
from api.support import Counter, call, echo
from raylite import exceptions
from support import leaks, wait_until


class KeywordOnlyError(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class LockedError(Exception):
    def __init__(self):
        self.lock, self.code = threading.Lock(), 7


@dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class UnprintableError(Exception):
    code = 7

    def __str__(self):
        raise RuntimeError("no text")


ERRORS = {
    "keyword_only": (lambda: KeywordOnlyError(code=7), "code"),
    "holds_a_lock": (LockedError, "code"),
    "frozen": (lambda: FrozenError(7), "code"),
    "unprintable": (UnprintableError, "code"),
    "c_fields": (lambda: FileNotFoundError(errno.ENOENT, "gone", "name"), "filename"),
    "library": (lambda: subprocess.CalledProcessError(7, "ls", output=bytes(2**20)), "output"),
    "stop_iteration": (lambda: StopIteration(7), "value"),
    "huge_message": (lambda: ValueError("x" * 2**21), "args"),
    "surrogate": (lambda: ValueError("\udcff"), "args"),
}


def test_an_exception_keeps_its_class_state_and_traceback_on_every_route(start):
    start()
    actor = Counter.remote()
    for name, (make, attribute) in ERRORS.items():

        def culprit(make=make):
            raise make()

        for ref in (
            call.remote(culprit),
            actor.call.remote(culprit),
            echo.remote(call.remote(culprit)),
            call.remote(lambda: ray.get(call.remote(culprit))),
        ):
            with pytest.raises(type(make())) as caught:
                ray.get(ref)
            assert isinstance(caught.value, exceptions.RayTaskError), name
            assert getattr(caught.value, attribute) == getattr(make(), attribute), name
            assert "in culprit\n    raise make()" in str(caught.value), name


def test_a_ref_inside_an_exception_keeps_its_object(start):
    start()

    def fail_with_ref():
        raise ValueError(ray.put(bytes(200_000)))

    with pytest.raises(ValueError) as caught:
        ray.get(call.remote(fail_with_ref))
    ray.get(echo.remote(1))
    assert ray.get(caught.value.args[0]) == bytes(200_000)


def test_a_ref_inside_a_constructors_exception_keeps_its_object(start):
    start()

    @ray.remote
    class Failing:
        def __init__(self):
            raise ValueError(ray.put("kept"))

        def ping(self):
            pass

    actor = Failing.remote()
    ray.wait([actor.ping.remote()])
    wait_until(lambda: leaks.daemon_counts()["workers"] == 0)
    with pytest.raises(exceptions.ActorDiedError) as caught:
        ray.get(actor.ping.remote())
    assert ray.get(caught.value.cause.args[0]) == "kept"


def test_an_exception_whose_class_only_the_worker_has_is_caught_by_its_base(start, tmp_path):
    start()
    (tmp_path / "workers_only.py").write_text("class Private(KeyError): pass")

    def fail_privately():
        import sys

        sys.path.append(str(tmp_path))
        raise __import__("workers_only").Private("key")

    with pytest.raises(KeyError, match=r"workers_only\.Private"):
        ray.get(call.remote(fail_privately))


def test_endless_recursion_fails_the_task_and_not_the_worker(start):
    start()

    def recurse():
        recurse()

    with pytest.raises(RecursionError):
        ray.get(call.options(max_retries=0).remote(recurse))


class Settings:
    def __init__(self):
        self.fine, self.pools = 1, {"main": [0, threading.Lock()]}


@pytest.mark.parametrize(
    ("send", "place"),
    [
        (lambda: echo.remote(Settings()), "argument 'value' of echo()"),
        (lambda: Counter.remote(start=Settings()), "argument 'start' of Counter()"),
        (lambda: Counter.remote().add.remote(Settings()), "argument 'amount' of Counter.add()"),
        (lambda: ray.put(Settings()), "put()"),
        (lambda: ray.get(call.remote(Settings)), "the result of call()"),
    ],
    ids=["task", "constructor", "method", "put", "result"],
)
def test_an_unpicklable_value_names_its_place_and_the_path_to_the_member(start, send, place):
    start()
    with pytest.raises(TypeError) as caught:
        send()
    assert place in str(caught.value)
    assert ".pools['main'][1]" in str(caught.value)
