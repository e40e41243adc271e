"""Reserves the workers' resources, and says how many workers the cluster has room for."""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import raylite
from raylite.train._config import ScalingConfig
from raylite.train._worker_group import TICK_S
from raylite.train.error import TrainingFailedError
from raylite.util import placement_group, placement_group_table, remove_placement_group
from raylite.util.placement_group import PlacementGroup, _has_labels
from raylite.util.scheduling_strategies import PlacementGroupSchedulingStrategy

Amounts = Mapping[str, float]

SPREAD_VARIABLE = "TRAIN_ENABLE_WORKER_SPREAD"
_SLACK = 1e-6
_LOOK_S = 2.0


class Placement:
    """One placement group at a time. It is kept over a restart, so no other work takes its room."""

    def __init__(self, scaling: ScalingConfig, has_datasets: bool) -> None:
        self._scaling = scaling
        self._has_datasets = has_datasets
        self._bundle = scaling._bundle
        self._group: PlacementGroup | None = None
        self._spared_cpus = 0
        self._nodes: set[str] = set()  # Those that lived when the group was placed.
        self._looks_at = 0.0
        self.size = 0

    @property
    def is_elastic(self) -> bool:
        return self._scaling.min_workers < self._scaling.max_workers

    def check_is_possible(self) -> None:
        """Refuse what a node that no other can join will never hold."""
        nodes, least = raylite.nodes(), self._scaling.min_workers
        if len(nodes) > 1 or nodes[0]["NodeManagerPort"]:
            return
        if self._count_in([total := nodes[0]["Resources"]]) < least:
            needs, has = self._bundle, {name: total.get(name, 0) for name in self._bundle}
            remedy = "Ask for less in ScalingConfig, or give init() more."
            if has.get("GPU") == 0:
                remedy = "Set use_gpu=False, or if it has a GPU, run `raylite doctor`."
            raise TrainingFailedError(
                f"num_workers={least} with {needs} each ({self._scaling.placement_strategy}) does "
                f"not fit on this machine, which has {has}. {remedy}"
            )

    def room(self) -> int:
        """Return how many workers there should be, given what is free and what this run holds."""
        least, most = self._scaling.min_workers, self._scaling.max_workers
        if not self.is_elastic:
            return least
        nodes = self._usable_nodes()
        free = {node["NodeID"]: Counter(node["Available"]) for node in nodes}
        if self._group is not None:
            for node_id, bundle in _placed(placement_group_table(self._group)):
                free.get(node_id, Counter()).update(bundle)
        for node in nodes:  # Its figures lag, so they may not yet show this run's bundles as taken.
            free[node["NodeID"]] &= Counter(node["Resources"])
        return max(least, min(most, self._count_in(list(free.values()))))

    def reserve(self, size: int) -> None:
        if size != self.size:
            self._create(size, spared_cpus=0)

    def is_placed(self) -> bool:
        return self._group is not None and placement_group_table(self._group)["state"] == "CREATED"

    def wait(self, on_tick: Callable[[], None]) -> None:
        """Return once the group is placed, with a CPU left for the tasks of the run's datasets.

        If there is none, the group is made again with one less, and ranks share the others. So of
        runs that fill a cluster, the last one makes room.
        """
        while True:
            assert self._group is not None
            ready = self._group.ready()
            try:
                # Unlike the group's own wait, this lends out the CPU of a calling task or trial.
                while not raylite.wait([ready], timeout=TICK_S)[0]:
                    on_tick()
            except BaseException:
                raylite.cancel(ready)
                raise
            raylite.get(ready)
            self._nodes = _living_nodes()
            if not self._can_spare_cpu or _has_free_cpu(counts_tasks=True):
                return
            self._create(self.size, self._spared_cpus + 1)

    def has_lost_a_node(self) -> bool:
        return bool(self._nodes - _living_nodes())

    def has_lost_its_spare_cpu(self) -> bool:
        """Return whether groups now hold every CPU, since the node with the others has gone."""
        if not self._can_spare_cpu or time.monotonic() < self._looks_at:
            return False
        self._looks_at = time.monotonic() + _LOOK_S
        return self.has_lost_a_node() and not _has_free_cpu(counts_tasks=False)

    @property
    def _can_spare_cpu(self) -> bool:
        return self._has_datasets and self._spared_cpus < self.size * self._bundle.get("CPU", 0)

    def bundles_by_rank(self) -> list[int]:
        """Ranks go node by node, the caller's first, unless each has labels of its own."""
        if isinstance(self._scaling.label_selector, list):
            return list(range(self.size))
        here = raylite.get_runtime_context().get_node_id()
        nodes = placement_group_table(self._group)["bundles_to_node_id"]
        return sorted(range(self.size), key=lambda index: (nodes[index] != here, nodes[index]))

    def actor_options(self, index: int) -> dict[str, Any]:
        assert self._group is not None
        bundle = self._group.bundle_specs[index]
        return {
            "num_cpus": bundle.pop("CPU", 0),
            "num_gpus": bundle.pop("GPU", 0),
            "memory": bundle.pop("memory", None),
            "resources": bundle,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, index),
        }

    def release(self) -> None:
        group, self._group, self.size = self._group, None, 0
        if group is not None:
            remove_placement_group(group)

    def _create(self, size: int, spared_cpus: int) -> None:
        self.release()
        bundles, owed = [dict(self._bundle) for _ in range(size)], float(spared_cpus)
        for bundle in reversed(bundles):
            if given := min(owed, bundle.get("CPU", 0)):
                bundle["CPU"], owed = bundle["CPU"] - given, owed - given
            if not any(bundle.values()):
                bundle["memory"] = 1  # A bundle must reserve something.
        chosen = self._scaling.label_selector
        selectors = chosen[:size] if isinstance(chosen, list) else [chosen or {}] * size
        strategy = self._scaling.placement_strategy
        if strategy == "PACK" and os.environ.get(SPREAD_VARIABLE) == "1":
            strategy = "SPREAD"
        self._group = placement_group(bundles, strategy, bundle_label_selector=selectors)
        self.size, self._spared_cpus = size, spared_cpus

    def _usable_nodes(self) -> list[dict[str, Any]]:
        chosen = self._scaling.label_selector
        selectors = chosen if isinstance(chosen, list) else [chosen or {}]
        return [
            node
            for node in raylite.nodes()
            if node["Alive"] and not node["IsDraining"]
            if any(_has_labels(selector, node["Labels"]) for selector in selectors)
        ]

    def _count_in(self, nodes: list[Amounts]) -> int:
        def count(free: Amounts) -> int:
            shares = (free.get(name, 0) / amount for name, amount in self._bundle.items())
            return int(max(0, min(shares, default=self._scaling.max_workers)) + _SLACK)

        counts, strategy = list(map(count, nodes)), self._scaling.placement_strategy
        if strategy == "STRICT_PACK":
            return max(counts, default=0)
        return sum(map(bool, counts)) if strategy == "STRICT_SPREAD" else sum(counts)


def _living_nodes() -> set[str]:
    return {node["NodeID"] for node in raylite.nodes() if node["Alive"]}


def _has_free_cpu(counts_tasks: bool) -> bool:
    """A node's own figure, which counts tasks and actors too, may lag behind the head's groups."""
    reserved: defaultdict[str, float] = defaultdict(float)
    for group in placement_group_table().values():
        for node_id, bundle in _placed(group):
            reserved[node_id] += bundle.get("CPU", 0)
    return any(
        node["Alive"] and node["Resources"].get("CPU", 0) - reserved[node["NodeID"]] >= 1 - _SLACK
        for node in raylite.nodes()
        if not counts_tasks or node["Available"].get("CPU", 0) >= 1 - _SLACK
    )


def _placed(group: dict[str, Any]) -> list[tuple[str, Amounts]]:
    nodes = {} if group["state"] == "REMOVED" else group["bundles_to_node_id"]
    return [(node_id, group["bundles"][index]) for index, node_id in nodes.items() if node_id]
