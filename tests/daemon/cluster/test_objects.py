"""Values that cross between nodes, and the references that keep them alive."""

import numpy as np
import pytest

import raylite as ray
from api.support import Counter
from support import wait_until
from support.placing import LARGE, counts_on, on, start_nodes

MIB = 1 << 20


@pytest.mark.parametrize("size", [0, 20_000, 200_000, MIB, MIB + 1, 9 * MIB])
def test_values_of_every_size_cross_both_ways(cluster, size):
    a, b = start_nodes(cluster, {}, {})
    data = np.random.default_rng(size).integers(0, 256, size, dtype=np.uint8)
    there = on(a).remote(np.invert, ray.put(data))
    assert np.array_equal(ray.get(on(b).remote(np.invert, there)), data)


def test_objects_larger_than_the_stores_cross(cluster):
    small = {"object_store_memory": 4 * MIB}
    a, b = start_nodes(cluster, small, small)
    refs = [on(a).remote(np.full, size * MIB, size, np.uint8) for size in (10, 3, 3, 3, 3)]
    sums = [on(b).remote(lambda array: int(array.sum()) // MIB, ref) for ref in refs]
    assert ray.get(sums) == [100, 9, 9, 9, 9]


def test_copies_serve_a_broadcast(cluster):
    readers = start_nodes(cluster, *[{}] * 6)
    array = np.ones(4 * MIB)
    ref = ray.put(array)
    assert ray.get([on(node).remote(np.sum, ref) for node in readers]) == [array.size] * 6
    nodes = [cluster.head_node, *readers]

    def copies_sent():
        return [counts_on(node)["sent_bytes"] // array.nbytes for node in nodes]

    wait_until(lambda: sum(copies_sent()) == 6)
    assert copies_sent()[0] < 6


def test_a_ref_passed_on_by_a_third_node_stays_valid(cluster):
    a, b, c = start_nodes(cluster, {}, {}, {})

    @ray.remote
    class Shelf:
        def keep(self, boxes):
            self.boxes = boxes

        def total(self):
            return [float(np.sum(ray.get(ray.get(box)[0]))) for box in self.boxes]

    shelf = on(c, Shelf).remote()
    for size in (1, LARGE) * 10:
        made = on(a).remote(lambda size: [ray.put([ray.put(np.ones(size))])], size)
        passed = on(b).remote(lambda boxes: ray.get(shelf.keep.remote(boxes)), made)
        del made
        ray.get(passed)
        assert ray.get(shelf.total.remote()) == [size]


def test_an_actor_ends_with_its_last_handle_on_any_node(cluster):
    a, b = start_nodes(cluster, {}, {})
    keeper = on(b, Counter).remote()
    handles = ray.put([on(a, Counter).remote()])
    assert ray.get(keeper.call.remote(lambda box: ray.get(box[0].add.remote()), handles)) == 1
    assert counts_on(a)["actors"] == 1
    del handles
    wait_until(lambda: counts_on(a)["actors"] == 0)
