"""Starts, reuses and ends the actors in which trials run, and reserves their resources."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import raylite
from raylite.tune._experiment_state import ExperimentState
from raylite.tune._resource_manager import Reservation, ResourceManager
from raylite.tune.resources import PlacementGroupFactory
from raylite.util import placement_group, remove_placement_group
from raylite.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

_CLEANUP_S = 60.0
_EXIT_S = 5.0


@dataclass(eq=False)
class TrackedActor:
    experiment: ExperimentState
    needs: PlacementGroupFactory
    reservation: Reservation
    actor: Any
    group: Any
    located: raylite.ObjectRef[str] | None  # For an actor with node affinity: ready at its start.


class ActorManager:
    def __init__(self) -> None:
        self.resources = ResourceManager()
        self._idle: list[TrackedActor] = []
        self._exits: deque[raylite.ObjectRef[Any]] = deque(maxlen=64)
        self.refresh()

    def refresh(self) -> None:
        self.resources.update(raylite.nodes())

    def has_room(self, needs: PlacementGroupFactory) -> bool:
        return bool(self._idle) or self.resources.find(needs) is not None

    def take(
        self, experiment: ExperimentState, needs: PlacementGroupFactory
    ) -> TrackedActor | None:
        """Return an actor that is idle or new, or None if there is no room."""
        for tracked in self._idle:
            if tracked.experiment is experiment and tracked.needs == needs:
                self._idle.remove(tracked)
                return tracked
        self.close_idle()
        if len(self.resources.totals) > 1:
            self.refresh()
        reservation = self.resources.find(needs)
        return None if reservation is None else self._start(experiment, needs, reservation)

    def is_misplaced(self, tracked: TrackedActor) -> bool:
        """Return whether the actor waits for a node that is full, while another node has room."""
        if tracked.located is None or raylite.wait([tracked.located], timeout=0)[0]:
            tracked.located = None
            return False
        other = self.resources.find(tracked.needs)
        is_available = self.resources.is_available
        return (
            other is not None
            and is_available(*other[0])
            and not is_available(*tracked.reservation[0])
        )

    def release(self, tracked: TrackedActor, is_reusable: bool) -> None:
        if is_reusable:
            self._idle.append(tracked)
        else:
            self._exits.append(tracked.actor.exit.remote())
            self._free(tracked)

    def kill(self, tracked: TrackedActor) -> None:
        raylite.kill(tracked.actor)
        self._free(tracked)

    def close_idle(self) -> None:
        if self._idle:
            exits = [tracked.actor.exit.remote() for tracked in self._idle]  # Runs `cleanup`.
            raylite.wait(exits, num_returns=len(exits), timeout=_CLEANUP_S)
            while self._idle:
                self.kill(self._idle.pop())

    def close(self) -> None:
        self.close_idle()
        if exits := list(self._exits):
            self._exits.clear()
            raylite.wait(exits, num_returns=len(exits), timeout=_EXIT_S)

    def _start(
        self, experiment: ExperimentState, needs: PlacementGroupFactory, reservation: Reservation
    ) -> TrackedActor:
        own = dict(needs._bundles[0])
        options: dict[str, Any] = {
            "num_cpus": own.pop("CPU", 0),
            "num_gpus": own.pop("GPU", None),
            "memory": own.pop("memory", None),
            "resources": own or None,
        }
        group, is_tied = None, not needs._is_group and len(self.resources.totals) > 1
        if needs._is_group:
            group = placement_group(needs.bundles, needs.strategy)
            index = -1 if needs.head_bundle_is_empty else 0
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, index, True)
        elif is_tied:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(
                reservation[0][0], soft=True
            )
        actor = experiment.actor_class.options(**options).remote()
        self.resources.take(reservation)
        return TrackedActor(
            experiment, needs, reservation, actor, group, actor.locate.remote() if is_tied else None
        )

    def _free(self, tracked: TrackedActor) -> None:
        self.resources.give_back(tracked.reservation)
        if tracked.group is not None:
            remove_placement_group(tracked.group)
        tracked.actor = tracked.located = None
