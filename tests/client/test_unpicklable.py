"""An unpicklable value is reported with the path to the member at fault."""

import collections
import functools
import threading
import time
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

from raylite._client import unpicklable
from raylite._client.unpicklable import explain_unpicklable

LOCK = threading.Lock()


def explain(value, label="argument 'x' of f()", dumps=cloudpickle.dumps, name="x"):
    with pytest.raises(Exception) as caught:
        dumps(value)
    error = explain_unpicklable(value, label, caught.value, dumps, name)
    assert type(error) is TypeError and error.__cause__ is caught.value
    return str(error)


class Slotted:
    __slots__ = ("lock", "unset")

    def __init__(self):
        self.lock = LOCK

    def method(self):
        pass


class DropsOne:
    def __init__(self):
        self.dropped, self.kept = threading.Lock(), LOCK

    def __getstate__(self):
        return {"renamed": self.kept}


class Reduced:
    def __reduce__(self):
        return Reduced, (1, LOCK)


class Refuses:
    def __getstate__(self):
        raise RuntimeError("not today")


def closure(lock):
    return lambda: lock


def with_class_attribute():
    return type("Local", (), {"lock": LOCK})


def with_method():
    class Local:
        def a(self):
            return super().a()

        @staticmethod
        def run():
            return LOCK

    return Local


def cycle():
    parent = SimpleNamespace()
    parent.child = SimpleNamespace(parent=parent)
    parent.lock = LOCK
    return parent


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (LOCK, "x"),
        ([1, (2, LOCK)], "x[1][1]"),
        ({LOCK: 1}, "x.<key>"),
        ({LOCK}, "x.<element>"),
        (collections.OrderedDict(a=collections.deque([LOCK])), "x['a'][0]"),
        (collections.namedtuple("Pair", "a b")(1, LOCK), "x[1]"),
        (np.array([1, LOCK]), "x.__getstate__()[4][1]"),
        (Slotted(), "x.lock"),
        (Slotted().method, "x.__self__.lock"),
        (DropsOne(), "x.kept"),
        (Reduced(), "x.__reduce__()[1][1]"),
        (closure(LOCK), "x.<closure>.lock"),
        (lambda: [LOCK for _ in "a"], "x.<globals>.LOCK"),
        (lambda a, b=LOCK, c=1: a.LOCK, "x.<defaults>.b"),
        (functools.partial(print, file=LOCK), "x.keywords['file']"),
        (with_class_attribute()(), "x.__class__.lock"),
        (with_method(), "x.run.<globals>.LOCK"),
        (cycle(), "x.lock"),
        ([[]] * 50_000 + [LOCK], "x[50000]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_path(value, path):
    assert f": {path} is a _thread.lock (" in explain(value)


def test_whole_message():
    config = SimpleNamespace(pool={"a": Slotted()})
    assert explain(config, "argument 'config' of train()", name="config").startswith(
        "Cannot serialize argument 'config' of train(): config.pool['a'].lock is a _thread.lock "
        "(cannot pickle '_thread.lock' object). Create it inside"
    )


def test_object_that_refuses_is_the_culprit():
    message = explain([Refuses()], "the result of f()", name=None)
    assert "value[0] is a " in message and "Refuses (not today)" in message


def test_generator_has_its_own_remedy():
    assert "into a list" in explain(n for n in "a")


def test_deep_nesting_is_named():
    value = []
    for _ in range(500_000):
        value = [value]
    assert "nested too deeply" in explain(value)


def test_search_is_bounded_in_time(monkeypatch):
    def slow_dumps(value):
        time.sleep(0.02)
        return cloudpickle.dumps(value)

    monkeypatch.setattr(unpicklable, "SEARCH_LIMIT_S", 0.1)
    assert "holds something" in explain([[]] * 200 + [LOCK], dumps=slow_dumps)
