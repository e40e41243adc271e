"""Counts what this run's trials need on each node, which limits how many actors it asks for.

The cluster's count of available resources would not do as that limit. It does not know the room
that trials keep for their actors, and it counts as free the CPUs that a waiting trial has lent to
its tasks. Neither count says when a trial starts, since other work may take resources at any time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from raylite.tune.resources import PlacementGroupFactory

Amounts = dict[str, float]
# Node ids and amounts. The trial's own process comes first.
Reservation = list[tuple[str, Amounts]]

_SLACK = 1e-6
_SHOWN_NODES = 5


class ResourceManager:
    def __init__(self) -> None:
        self.totals: dict[str, Amounts] = {}
        self.usable_cpus: dict[str, float] = {}  # Each node's, less those that other work holds.
        self._available: dict[str, Amounts] = {}
        self._taken: defaultdict[str, defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )

    def update(self, nodes: list[dict[str, Any]], is_settled: bool) -> None:
        """`is_settled` says that the nodes' figures include all that has been taken."""
        usable = [node for node in nodes if node["Alive"] and not node.get("IsDraining")]
        self.totals = {node["NodeID"]: node["Resources"] for node in usable}
        self._available = {node["NodeID"]: dict(node["Available"]) for node in usable}
        before, self.usable_cpus = self.usable_cpus, {}
        for node, total in self.totals.items():
            cpus = self._taken[node]["CPU"] + self._available[node].get("CPU", 0)
            most = total.get("CPU", 0)
            self.usable_cpus[node] = min(cpus, most if is_settled else before.get(node, most))

    def find(self, needs: PlacementGroupFactory) -> Reservation | None:
        """Return the nodes that have room for `needs` beside the running trials, or None."""
        free = {
            node: {name: amount - self._taken[node][name] for name, amount in total.items()}
            for node, total in self.totals.items()
        }
        return self._arrange(needs, free)

    def can_ever_hold(self, needs: PlacementGroupFactory) -> bool:
        free = {node: dict(total) for node, total in self.totals.items()}
        return self._arrange(needs, free) is not None

    def is_available(self, node: str, amounts: Amounts) -> bool:
        """Return whether this much is free, if other work has what it had at the last `update`."""
        return _fits(amounts, self._available.get(node, {}))

    def get_num_cpus(self) -> float:
        return sum(total.get("CPU", 0) for total in self.totals.values())

    def take(self, reservation: Reservation) -> None:
        self._count(reservation, 1)

    def give_back(self, reservation: Reservation) -> None:
        self._count(reservation, -1)

    def describe_use(self, waiting: Iterable[Reservation]) -> str:
        total: Counter[str] = Counter()
        taken: Counter[str] = Counter()
        for node, amounts in self.totals.items():
            total.update(amounts)
            taken.update(self._taken[node])
        for reservation in waiting:
            for _, amounts in reservation:
                taken.subtract(amounts)
        shown = [name for name in total if name in ("CPU", "GPU") or taken[name] > _SLACK]
        used = ", ".join(f"{abs(round(taken[n], 4)):g}/{total[n]:g} {n}" for n in shown)
        nodes = f", on {len(self.totals)} nodes" if len(self.totals) > 1 else ""
        return f"Resources in use: {used}{nodes}"

    def describe_misfit(self, needs: PlacementGroupFactory) -> str:
        wanted = _describe(needs.required_resources)
        if needs._is_group:
            wanted += f", in the bundles {needs.bundles} ({needs.strategy})"
        elif len(needs._bundles) > 1:
            wanted += f", of which {_describe(needs._bundles[0]) or 'none'} for itself"
        has = Counter(
            _describe({name: total.get(name, 0) for name in needs.required_resources})
            for total in self.totals.values()
        )
        nodes = "; ".join(
            f"{count} nodes have {amounts} each" if count > 1 else f"1 node has {amounts}"
            for amounts, count in has.most_common(_SHOWN_NODES)
        )
        return (
            f"needs {wanted}, which does not fit even in the empty cluster: {nodes}. Ask for less "
            "with tune.with_resources(), give init() more, or add a node."
        )

    def _count(self, reservation: Reservation, sign: int) -> None:
        for node, amounts in reservation:
            available = self._available.get(node, {})
            for name, amount in amounts.items():
                self._taken[node][name] += sign * amount
                available[name] = available.get(name, 0) - sign * amount

    def _arrange(
        self, needs: PlacementGroupFactory, free: dict[str, Amounts]
    ) -> Reservation | None:
        head, *others = needs._bundles
        if needs._is_group and needs.strategy == "STRICT_PACK":
            return self._place([needs.required_resources], needs.strategy, free)
        if needs._is_group:
            # Large bundles go first, or small ones might fill the only nodes that fit the large.
            bundles = sorted(
                needs.bundles, key=lambda b: (b.get("GPU", 0), len(b), sum(b.values()))
            )
            return self._place(bundles[::-1], needs.strategy, free)
        reservation = self._place([head], "PACK", free)
        if reservation is None:
            return None
        for name, amount in (pair for bundle in others for pair in bundle.items()):
            for node in sorted(free, key=lambda node: node != reservation[0][0]):
                if (part := min(amount, free[node].get(name, 0))) > _SLACK:
                    reservation.append((node, {name: part}))
                    amount -= part
            if amount > _SLACK:
                return None
        return reservation

    def _place(
        self, bundles: list[Amounts], way: str, free: dict[str, Amounts]
    ) -> Reservation | None:
        reservation: Reservation = []
        used: set[str] = set()
        for bundle in bundles:
            ranked = [
                (
                    (node in used) != way.endswith("SPREAD"),
                    self.is_available(node, bundle),
                    "GPU" in bundle or not self.totals[node].get("GPU"),
                    left.get("CPU", 0),
                    node,
                )
                for node, left in free.items()
                if _fits(bundle, left) and not (way == "STRICT_SPREAD" and node in used)
            ]
            if not ranked:
                return None
            node = max(ranked)[-1]
            for name, amount in bundle.items():
                free[node][name] -= amount
            reservation.append((node, bundle))
            used.add(node)
        return reservation


def _fits(amounts: Amounts, free: Amounts) -> bool:
    return all(amount <= free.get(name, 0) + _SLACK for name, amount in amounts.items())


def _describe(amounts: Amounts) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in amounts.items())
