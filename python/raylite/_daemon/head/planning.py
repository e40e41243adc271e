"""Chooses nodes for the bundles of a placement group. Pure and deterministic.

The strict strategies are solved exactly, and so are the others when all bundles are one size.
Otherwise this is bin packing: a greedy pass that moves earlier bundles aside, and then a search of
bounded length. So a large and very tight group can be reported as not fitting when it would.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from raylite._base.validators import to_steps
from raylite._protocol.constraints import matches

if TYPE_CHECKING:
    from raylite._protocol.specs import Selector

_SEARCH_LOOKS = 100_000  # How many nodes the search may look at: some tens of milliseconds.


class _Bundle(NamedTuple):
    need: int
    allowed: int  # A bit for each node that the bundle may use.


class _Problem(NamedTuple):
    """The bundles to place and the nodes on offer, which are numbered from the roomiest.

    A vector of resources is one integer, with a field for each resource and a guard bit above
    each field. A node's guard bits are set, and a subtraction clears one if the need is too great.
    """

    bundles: list[_Bundle]
    free: list[int]
    guard: int
    loads: list[int]  # How many of the group's bundles each node has already.


def plan(
    bundles: list[dict[str, float]],
    selectors: Sequence[Selector],
    strategy: str,
    placed: list[int | None],
    nodes: dict[int, tuple[dict[str, float], dict[str, str]]],
) -> list[int] | None:
    """Return a node's key for every bundle, or None if they do not fit.

    `nodes` has each node's free resources and its labels. Bundles with a node in `placed` stay
    there, and their resources are not among the free resources.
    """
    missing = [index for index, key in enumerate(placed) if key is None]
    loads = Counter(key for key in placed if key is not None)
    chosen: dict[int, int] = {}
    if missing:
        wanted = [(bundles[index], selectors[index]) for index in missing]
        posed = _pose(wanted, nodes, loads)
        if posed is None:
            return None
        problem, keys = posed
        if strategy == "STRICT_PACK" and sum(map(bool, problem.loads)) < len(loads):
            return None  # The node that has the group's other bundles is not on offer.
        numbers = _solve(problem, strategy)
        if numbers is None:
            return None
        chosen = {index: keys[number] for index, number in zip(missing, numbers, strict=True)}
    return [chosen[index] if key is None else key for index, key in enumerate(placed)]


def _pose(
    wanted: list[tuple[dict[str, float], Selector]],
    nodes: dict[int, tuple[dict[str, float], dict[str, str]]],
    loads: Counter[int],
) -> tuple[_Problem, list[int]] | None:
    """Return the problem and its nodes' keys, or None if the totals already rule out a plan."""
    names = sorted({name for bundle, _ in wanted for name, amount in bundle.items() if amount})

    def steps(amounts: dict[str, float]) -> list[int]:
        return [max(to_steps(amounts.get(name, 0)), 0) for name in names]

    needs = [steps(bundle) for bundle, _ in wanted]
    totals = [max(sum(column), 1) for column in zip(*needs, strict=True)]
    rooms = {key: list(map(min, steps(free), totals)) for key, (free, _) in nodes.items()}
    for field in range(len(names)):
        if sum(room[field] for room in rooms.values()) < sum(need[field] for need in needs):
            return None

    def size(vector: list[int]) -> float:
        return sum(amount / total for amount, total in zip(vector, totals, strict=True))

    # The scarcest resource gets the highest field, so that a larger packed need is harder to meet.
    supply = [sum(room[field] for room in rooms.values()) for field in range(len(names))]
    fields = sorted(range(len(names)), key=lambda field: -supply[field] / totals[field])
    width = max(totals, default=0).bit_length() + 1

    def pack(vector: list[int]) -> int:
        return sum(vector[field] << (place * width) for place, field in enumerate(fields))

    keys = sorted(nodes, key=lambda key: (-size(rooms[key]), key))
    guard = pack([1 << (width - 1)] * len(names))
    free = [guard | pack(rooms[key]) for key in keys]
    packed = [pack(need) for need in needs]
    large_enough = {
        need: sum(1 << n for n, room in enumerate(free) if (room - need) & guard == guard)
        for need in set(packed)
    }
    labelled = {
        selector: sum(1 << n for n, key in enumerate(keys) if matches(selector, nodes[key][1]))
        for selector in {selector for _, selector in wanted}
    }
    bundles = [
        _Bundle(need, large_enough[need] & labelled[selector])
        for need, (_, selector) in zip(packed, wanted, strict=True)
    ]
    return _Problem(bundles, free, guard, [loads[key] for key in keys]), keys


def _solve(problem: _Problem, strategy: str) -> list[int] | None:
    if not all(bundle.allowed for bundle in problem.bundles):
        return None
    spreads = strategy.endswith("SPREAD")
    ideal = _all_apart(problem) if spreads else _all_together(problem)
    if ideal is not None or strategy.startswith("STRICT"):
        return ideal
    return _greedy(problem, spreads) or _greedy(problem, not spreads) or _search(problem)


def _all_together(problem: _Problem) -> list[int] | None:
    bundles, free, guard, loads = problem
    need, allowed = sum(bundle.need for bundle in bundles), (1 << len(free)) - 1
    for bundle in bundles:
        allowed &= bundle.allowed
    for node in _members(allowed):
        if (free[node] - need) & guard == guard and loads[node] == sum(loads):
            return [node] * len(bundles)
    return None


def _all_apart(problem: _Problem) -> list[int] | None:
    """A bipartite matching: each unused node has room for one bundle, whatever its size."""
    if len(problem.bundles) > problem.loads.count(0):
        return None
    bundles = [_Bundle(1, bundle.allowed) for bundle in problem.bundles]
    free = [0b10 if load else 0b11 for load in problem.loads]
    return _greedy(_Problem(bundles, free, 0b10, problem.loads), spreads=True)


def _greedy(problem: _Problem, spreads: bool) -> list[int] | None:
    bundles, guard = problem.bundles, problem.guard
    free, loads = list(problem.free), list(problem.loads)
    owners = [-1] * len(bundles)
    residents: list[list[int]] = [[] for _ in free]
    members = {allowed: _members(allowed) for allowed in {each.allowed for each in bundles}}
    rank = loads.__getitem__ if spreads else lambda node: not loads[node]

    def move(index: int, node: int) -> int:
        old, owners[index] = owners[index], node
        if old >= 0:
            free[old] += bundles[index].need
            loads[old] -= 1
            residents[old].remove(index)
        free[node] -= bundles[index].need
        loads[node] += 1
        residents[node].append(index)
        return old

    def make_room(first: int) -> bool:
        """Look for a chain of bundles that each take the place of the next: an augmenting path."""
        displaced_by: dict[int, int] = {}
        queue, seen = deque([first]), 0
        while queue:
            index = queue.popleft()
            need, allowed = bundles[index]
            for node in _members(allowed & ~seen):
                if (free[node] - need) & guard == guard:
                    while (node := move(index, node)) >= 0:
                        index = displaced_by[index]
                    return True
                for other in residents[node]:
                    if (free[node] + bundles[other].need - need) & guard == guard:
                        displaced_by[other] = index
                        queue.append(other)
            seen |= allowed
        return False

    for index in _hardest_first(bundles):
        need, allowed = bundles[index]
        fitting = [node for node in members[allowed] if (free[node] - need) & guard == guard]
        if fitting:
            move(index, min(fitting, key=rank))
        elif not make_room(index):
            return None
    return owners


def _search(problem: _Problem) -> list[int] | None:
    """Backtrack, skipping choices that only swap equal bundles or equal nodes."""
    bundles, guard, free = problem.bundles, problem.guard, list(problem.free)
    order = _hardest_first(bundles)
    members = {allowed: _members(allowed) for allowed in {each.allowed for each in bundles}}
    kinds = [0] * len(free)  # Nodes of one kind are allowed to the same bundles.
    for bit, numbers in enumerate(members.values()):
        for node in numbers:
            kinds[node] |= 1 << bit
    owners = [-1] * len(bundles)

    def choices(depth: int) -> Iterator[int]:
        need, allowed = bundle = bundles[order[depth]]
        lowest = owners[order[depth - 1]] if depth and bundles[order[depth - 1]] == bundle else 0
        tried = set()
        for node in members[allowed]:
            fits = node >= lowest and (free[node] - need) & guard == guard
            if fits and (state := (free[node], kinds[node])) not in tried:
                tried.add(state)
                free[node] -= need
                yield node
                free[node] += need

    stack, looks = [choices(0)], 0
    while stack and looks < _SEARCH_LOOKS + len(bundles) * len(free):
        node = next(stack[-1], -1)
        if node < 0:
            stack.pop()
            continue
        owners[order[len(stack) - 1]] = node
        if len(stack) == len(order):
            return owners
        stack.append(choices(len(stack)))
        looks += len(free)
    return None


def _hardest_first(bundles: list[_Bundle]) -> list[int]:
    def ease(index: int) -> tuple[int, int, int]:
        need, allowed = bundles[index]
        return allowed.bit_count(), -need, allowed

    return sorted(range(len(bundles)), key=ease)


def _members(mask: int) -> list[int]:
    return [number for number, digit in enumerate(reversed(f"{mask:b}")) if digit == "1"]
