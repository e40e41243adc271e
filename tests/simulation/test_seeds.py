"""Some seeds of the simulation. ci/soak/simulate runs thousands, and replays one with a trace."""

import pytest

from raylite._daemon.head.head import Head
from raylite._daemon.head.inheritance import Inheritance
from raylite._daemon.member.bundles import Bundles
from simulation.scenario import simulate

# These once failed: a detached actor constructed twice, a result dropped with a drained node, and
# a constructor's argument freed under it.
_REGRESSIONS = (144, 265, 456, 2374, 2809)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_small_clusters(first):
    for seed in range(first, first + 50):
        print(f"ci/soak/simulate {seed} --trace")
        simulate(seed)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("seed", "node_count"), [(3, 50), (2, 200), *((seed, None) for seed in _REGRESSIONS)]
)
def test_seed(seed, node_count):
    simulate(seed, node_count)


def test_programs_end_when_views_wait_for_their_turn(monkeypatch):
    monkeypatch.setattr("raylite._daemon.head.head._VIEW_COPIES_PER_TICK", 1)
    for seed in range(12):
        simulate(seed, 8)


def test_a_seed_repeats_exactly():
    assert simulate(7) == simulate(7) != simulate(11)


@pytest.mark.parametrize(
    ("cls", "name", "fault", "complaint"),
    [
        (Head, "_count_fence", lambda *_: None, "did not end"),
        (Bundles, "tick", lambda _: None, "did not end"),
        (Bundles, "_group_settled", lambda *_: None, "did not end"),
        (Inheritance, "tick", lambda _: None, "did not end"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, cls, name, fault, complaint):
    monkeypatch.setattr(cls, name, fault)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(300):
            simulate(seed)
