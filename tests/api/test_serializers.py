"""Custom serializers, and finding what cannot be serialized."""

import io
import threading

import pytest

from api.engine import ray
from api.support import call

pytestmark = pytest.mark.usefixtures("cluster")


class Guarded:
    def __init__(self, value):
        self.value = value
        self.lock = threading.Lock()


def test_serializer_applies_until_it_is_deregistered():
    ray.util.register_serializer(Guarded, serializer=lambda x: x.value, deserializer=Guarded)
    try:
        assert ray.get(ray.put(Guarded(1))).value == 1
        assert ray.get(call.remote(lambda box: box["x"].value, {"x": Guarded(2)})) == 2
        assert ray.util.inspect_serializability(Guarded(3)) == (True, set())
    finally:
        ray.util.deregister_serializer(Guarded)
    with pytest.raises(TypeError):
        ray.put(Guarded(4))
    ray.util.deregister_serializer(Guarded)


def test_inspection_finds_the_member():
    guarded, report = Guarded(1), io.StringIO()

    def function():
        return guarded

    is_fine, (failure,) = ray.util.inspect_serializability(function, "job", print_file=report)
    assert not is_fine and "lock" in report.getvalue()
    assert failure.obj is guarded.lock and failure.parent is guarded
    assert failure.path == ("job", "guarded", "lock")

    _, (failure,) = ray.util.inspect_serializability(function, depth=1)
    assert failure.obj is guarded


def test_inspection_of_the_culprit_itself():
    lock = threading.Lock()
    is_fine, (failure,) = ray.util.inspect_serializability(lock)
    assert not is_fine and failure.obj is lock and failure.parent is None
