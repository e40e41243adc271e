"""The tree behind prioritised replay."""

import numpy as np
import pytest

from raylite.rllib._sum_tree import SumTree


def draw(tree, fractions):
    indexes, priorities = np.empty(len(fractions), np.int64), np.empty(len(fractions))
    tree.sample(np.asarray(fractions, float), indexes, priorities)
    return indexes, priorities


@pytest.mark.parametrize("capacity", [1, 2, 37, 1024])
def test_draws_agree_with_a_cumulative_sum(capacity):
    random, tree, model = np.random.default_rng(capacity), SumTree(capacity), np.zeros(capacity)
    for _ in range(20):
        indexes = random.integers(capacity, size=10, dtype=np.int64)
        priorities = np.append(random.integers(0, 5, size=9), 1.0)
        tree.update(indexes, priorities)
        model[indexes] = priorities
        assert (tree.total, tree.minimum) == (model.sum(), model[model > 0].min())
        fractions = random.random(100)
        expected = np.searchsorted(model.cumsum(), fractions * model.sum(), side="right")
        assert np.array_equal(draw(tree, fractions), (expected, model[expected]))
        assert draw(tree, [0, 1])[1].all()


@pytest.mark.parametrize(("index", "priority"), [(4, 1), (-1, 1), (1, -1), (1, np.nan)])
def test_a_bad_update_changes_nothing(index, priority):
    tree = SumTree(4)
    with pytest.raises((IndexError, ValueError)):
        tree.update(np.array([0, index], np.int64), np.array([1.0, priority]))
    with pytest.raises(ValueError, match="above zero"):
        draw(tree, [0.5])
