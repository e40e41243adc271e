"""The cluster's key-value store."""

import importlib

import pytest

from api.engine import ENGINE, ray
from api.support import call

kv = importlib.import_module(f"{ENGINE}.experimental.internal_kv")

pytestmark = pytest.mark.usefixtures("cluster")


def test_put_says_whether_the_key_existed():
    assert kv._internal_kv_initialized()
    assert kv._internal_kv_get("put") is None and not kv._internal_kv_exists("put")
    assert kv._internal_kv_put("put", "one") is False
    assert kv._internal_kv_put("put", "two", overwrite=False) is True
    assert kv._internal_kv_get("put") == b"one"
    assert kv._internal_kv_put(b"put", b"three") is True
    assert kv._internal_kv_get("put") == b"three"


@pytest.mark.parametrize("size", [0, 256, 3 << 20])
def test_values_are_any_bytes(size):
    key, value = b"\0\xff\r\n%d" % size, bytes(range(256)) * (size // 256)
    kv._internal_kv_put(key, value)
    assert kv._internal_kv_exists(key) and kv._internal_kv_get(key) == value


def test_namespaces_are_apart():
    kv._internal_kv_put("shared", "a", namespace="a")
    kv._internal_kv_put("shared", "b", namespace=b"b")
    assert kv._internal_kv_get("shared") is None
    assert kv._internal_kv_del("shared", namespace="b") == 1
    assert kv._internal_kv_get("shared", namespace=b"a") == b"a"
    assert kv._internal_kv_list("", namespace="a") == [b"shared"]


def test_listing_and_deleting_by_prefix():
    for key in ("tree/a", "tree/b", "treetop"):
        kv._internal_kv_put(key, "x")
    assert sorted(kv._internal_kv_list("tree/")) == [b"tree/a", b"tree/b"]
    assert kv._internal_kv_del("tree/") == 0
    assert kv._internal_kv_del("tree/", del_by_prefix=True) == 2
    assert kv._internal_kv_list("tree") == [b"treetop"]


def test_one_of_many_tasks_claims_a_key():
    def claim(number):
        return not kv._internal_kv_put("claim", str(number), overwrite=False)

    claims = ray.get([call.remote(claim, number) for number in range(8)])
    assert sum(claims) == 1 and int(kv._internal_kv_get("claim")) == claims.index(True)


@pytest.mark.parametrize("arguments", [(1, "a"), ("a", 1), ("a", "b", "yes")])
def test_other_types_are_refused(arguments):
    with pytest.raises(AssertionError):
        kv._internal_kv_put(*arguments)
