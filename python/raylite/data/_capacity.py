"""Divides the cluster among the stages of one run: bytes of the store, CPUs and other resources."""

from __future__ import annotations

import math

import raylite
from raylite.data._compute import Placement
from raylite.data.context import DataContext

_BLOCKS_PER_CPU = 8  # That fit in the store.
_SLOTS_PER_CPU = 4  # For work that asks for no CPU.
_LEAST_BLOCK_BYTES = 256 << 10
_LARGEST_PARTITION_BYTES = 1 << 30
_RESOURCES = {
    "cpu": "CPU",
    "gpu": "GPU",
    "memory": "memory",
    "object_store_memory": "object_store_memory",
}


class Capacity:
    def __init__(self, context: DataContext) -> None:
        if not raylite.is_initialized():
            raylite.init()
        self._totals = totals = dict(raylite.cluster_resources())
        options, all_cpus = context.execution_options, totals.get("CPU", 0)
        for field, name in _RESOURCES.items():
            limit = getattr(options.resource_limits, field)
            rest = totals.get(name, 0) - (getattr(options.exclude_resources, field) or 0)
            totals[name] = max(0, rest if limit is None else min(rest, limit))
        # The scheduler shares CPUs out by itself, but knows nothing of a limit on them.
        self._is_cpu_limited = totals["CPU"] < all_cpus
        self.cpus = max(1, int(totals["CPU"]))
        store = int(totals["object_store_memory"])
        self.budget_bytes = store // 2
        fitting = max(store // (self.cpus * _BLOCKS_PER_CPU), _LEAST_BLOCK_BYTES)
        wanted = context.target_max_block_size
        self.block_bytes = 1 << 62 if wanted is None else int(min(wanted, fitting))
        # Larger partitions make fewer buckets, which often saves an exchange its second round.
        self.partition_bytes = int(min(wanted or _LARGEST_PARTITION_BYTES, 2 * fitting))

    def slots(self, placement: Placement) -> int:
        """Return how many of these tasks or actors could run at once, if nothing else did."""
        fitting = [self._totals.get(r, 0) / amount for r, amount in placement.resources.items()]
        if not fitting and math.isinf(placement.most):
            return self.cpus * _SLOTS_PER_CPU
        return max(1, int(min([*fitting, placement.most]) + 1e-6))

    def held(self, placement: Placement) -> dict[str, float]:
        """Return the resources that an idle actor or a paused task does not lend out."""
        resources = placement.resources
        return {r: resources[r] for r in resources if r != "CPU" or self._is_cpu_limited}

    def share_out(self, placements: list[Placement]) -> list[int] | None:
        """Return how many workers each stage may have, or None if one of each does not fit."""
        counts, spare = [0] * len(placements), dict(self._totals)
        needs, slots = list(map(self.held, placements)), list(map(self.slots, placements))
        growing = list(range(len(placements)))
        while growing:
            for index in list(growing):
                need = needs[index]
                fits = all(spare.get(r, 0) + 1e-6 >= amount for r, amount in need.items())
                if not fits and not counts[index]:
                    return None
                if fits:
                    counts[index] += 1 if need else slots[index]
                    spare.update({r: spare[r] - amount for r, amount in need.items()})
                if not fits or counts[index] == slots[index]:
                    growing.remove(index)
        return counts
