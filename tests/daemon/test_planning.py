"""Bundles are placed wherever trying every assignment would place them."""

import itertools
import random
from collections import Counter

import pytest

from raylite._daemon.head.planning import plan
from raylite._protocol.constraints import matches

STRATEGIES = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]


def zone(*values, negated=False):
    return (("zone", negated, values),)


def cpus(*amounts):
    return [{"CPU": float(amount)} for amount in amounts]


def machines(*amounts):
    return {key: (free, {"zone": str(key)}) for key, free in enumerate(cpus(*amounts))}


def plan_anew(bundles, strategy, nodes, selectors=None):
    selectors = selectors or [()] * len(bundles)
    chosen = plan(bundles, selectors, strategy, [None] * len(bundles), nodes)
    assert chosen is None or is_valid(
        chosen, bundles, selectors, strategy, [None] * len(bundles), nodes
    )
    return chosen


def is_valid(chosen, bundles, selectors, strategy, placed, nodes):
    used = Counter()
    for key, bundle, selector, old in zip(chosen, bundles, selectors, placed, strict=True):
        if old is None:
            if not matches(selector, nodes[key][1]):
                return False
            used.update({(key, name): amount for name, amount in bundle.items()})
        elif key != old:
            return False
    if any(amount > nodes[key][0].get(name, 0) + 1e-9 for (key, name), amount in used.items()):
        return False
    required = {"STRICT_PACK": 1, "STRICT_SPREAD": len(bundles)}.get(strategy)
    return required in (None, len(set(chosen)))


def random_case(rng, strategy):
    nodes = {
        key: (
            {"CPU": rng.randint(2, 12) / 2, **({"GPU": 2.0} if rng.random() < 0.7 else {})},
            {"zone": rng.choice("abc")},
        )
        for key in rng.sample(range(50), rng.randint(1, 4))
    }
    count = rng.randint(1, 4 if strategy.startswith("STRICT") else 6)
    bundles = [
        {"CPU": rng.randint(1, 6) / 2, **({"GPU": 1.0} if rng.random() < 0.3 else {})}
        for _ in range(count)
    ]
    selectors = [rng.choice([(), (), (), zone("a", "b"), zone("a", negated=True)]) for _ in bundles]
    placed = [None] * count
    keys = [*nodes, 99]  # A node that has a bundle need not be on offer for more.
    keys = [rng.choice(keys)] * 2 if strategy == "STRICT_PACK" else rng.sample(keys, 2)
    for key in keys[: rng.choice([0, 0, 1, 2])]:
        placed[rng.randrange(count)] = key
    return bundles, selectors, strategy, placed, nodes


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_agrees_with_brute_force(strategy):
    outcomes = Counter()
    for seed in range(600):
        case = random_case(random.Random(seed), strategy)
        *_, placed, nodes = case
        options = [list(nodes) if key is None else [key] for key in placed]
        exists = any(is_valid(each, *case) for each in itertools.product(*options))
        chosen = plan(*case)
        assert (chosen is not None) == exists, f"seed {seed}"
        assert chosen is None or is_valid(chosen, *case), f"seed {seed}"
        assert plan(*case[:-1], dict(reversed(nodes.items()))) == chosen, f"seed {seed}"
        outcomes[exists] += 1
    assert min(outcomes[True], outcomes[False]) > 100


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD"])
def test_fills_nodes_exactly(strategy):
    for seed in range(200):
        rng = random.Random(seed)
        parts = [[rng.randint(2, 9) for _ in range(rng.randint(1, 3))] for _ in range(4)]
        bundles = cpus(*itertools.chain(*parts))
        rng.shuffle(bundles)
        assert plan_anew(bundles, strategy, machines(*map(sum, parts))), f"seed {seed}"


def test_pack_uses_few_nodes():
    assert plan_anew(cpus(1, 1, 1), "PACK", machines(2, 2, 3)) == [2, 2, 2]
    assert set(plan_anew(cpus(1, 1, 1, 1, 1), "PACK", machines(1, 1, 3, 1, 2))) == {2, 4}
    assert plan(cpus(1, 1), [(), ()], "PACK", [0, None], machines(1, 8)) == [0, 0]


def test_spread_uses_many_nodes():
    assert Counter(plan_anew(cpus(*[1] * 6), "SPREAD", machines(8, 2, 8))) == {0: 2, 1: 2, 2: 2}
    assert plan(cpus(1, 1), [(), ()], "SPREAD", [1, None], machines(1, 8)) == [1, 0]


def test_fractions_add_up():
    assert plan_anew(cpus(0.1, 0.1, 0.1), "STRICT_PACK", machines(0.3)) == [0, 0, 0]
    assert plan_anew(cpus(0.1, 0.1, 0.1001), "PACK", machines(0.3)) is None


def test_no_nodes():
    for strategy in STRATEGIES:
        assert plan_anew(cpus(1), strategy, {}) is None
        assert plan(cpus(1), [()], strategy, [7], {}) == [7]


@pytest.mark.parametrize(("strategy", "each"), [("STRICT_SPREAD", 1), ("PACK", 5), ("SPREAD", 5)])
def test_large_group_with_overlapping_selectors(strategy, each):
    rng = random.Random(0)
    zones = [*range(200)] * each
    rng.shuffle(zones)
    selectors = [zone(str(number), str(rng.randrange(200))) for number in zones]
    assert plan_anew(cpus(*[1] * len(zones)), strategy, machines(*[each] * 200), selectors)


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD"])
def test_large_group_of_many_shapes(strategy):
    rng = random.Random(0)
    bundles = [{"CPU": rng.randint(1, 4), "memory": rng.randint(1, 2**30)} for _ in range(1000)]
    nodes = {key: ({"CPU": 14.0, "memory": 2.0**32}, {}) for key in range(200)}
    assert plan_anew(bundles, strategy, nodes)


def test_search_gives_up():
    nodes = machines(*(5 + key / 1000 for key in range(200)))
    assert plan_anew(cpus(*[2] * 401), "PACK", nodes) is None
