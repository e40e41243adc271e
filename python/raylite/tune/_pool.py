"""The actors in which trials run, with the resources that each one stands for."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import raylite
from raylite.tune._ledger import Ledger, Shares
from raylite.tune.resources import PlacementGroupFactory
from raylite.util import placement_group, remove_placement_group
from raylite.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

if TYPE_CHECKING:
    from raylite.tune._plan import Plan

_CLEANUP_S = 60.0
_EXIT_S = 5.0


@dataclass(eq=False)
class Seat:
    plan: Plan
    needs: PlacementGroupFactory
    shares: Shares
    actor: Any
    group: Any
    located: raylite.ObjectRef[str] | None  # If it is tied to a node: ready once it has started.


class Pool:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self._idle: list[Seat] = []
        self._exits: deque[raylite.ObjectRef[Any]] = deque(maxlen=64)
        self.refresh()

    def refresh(self) -> None:
        self.ledger.update(raylite.nodes())

    def has_room(self, needs: PlacementGroupFactory) -> bool:
        return bool(self._idle) or self.ledger.find(needs) is not None

    def take(self, plan: Plan, needs: PlacementGroupFactory) -> Seat | None:
        """Return an actor that is idle or new, or None if there is no room."""
        for seat in self._idle:
            if seat.plan is plan and seat.needs == needs:
                self._idle.remove(seat)
                return seat
        self.close_idle()
        if len(self.ledger.totals) > 1:
            self.refresh()
        shares = self.ledger.find(needs)
        return None if shares is None else self._start(plan, needs, shares)

    def is_misplaced(self, seat: Seat) -> bool:
        """Return whether it waits for a node that other work has filled, while another is free."""
        if seat.located is None or raylite.wait([seat.located], timeout=0)[0]:
            seat.located = None
            return False
        other = self.ledger.find(seat.needs)
        is_available = self.ledger.is_available
        return other is not None and is_available(*other[0]) and not is_available(*seat.shares[0])

    def release(self, seat: Seat, is_reusable: bool) -> None:
        if is_reusable:
            self._idle.append(seat)
        else:
            self._exits.append(seat.actor.exit.remote())
            self._free(seat)

    def kill(self, seat: Seat) -> None:
        raylite.kill(seat.actor)
        self._free(seat)

    def close_idle(self) -> None:
        if self._idle:
            exits = [seat.actor.exit.remote() for seat in self._idle]  # These call `cleanup`.
            raylite.wait(exits, num_returns=len(exits), timeout=_CLEANUP_S)
            while self._idle:
                self.kill(self._idle.pop())

    def close(self) -> None:
        self.close_idle()
        if exits := list(self._exits):
            self._exits.clear()
            raylite.wait(exits, num_returns=len(exits), timeout=_EXIT_S)

    def _start(self, plan: Plan, needs: PlacementGroupFactory, shares: Shares) -> Seat:
        own = dict(needs._bundles[0])
        options: dict[str, Any] = {
            "num_cpus": own.pop("CPU", 0),
            "num_gpus": own.pop("GPU", None),
            "memory": own.pop("memory", None),
            "resources": own or None,
        }
        group, is_tied = None, not needs._is_group and len(self.ledger.totals) > 1
        if needs._is_group:
            group = placement_group(needs.bundles, needs.strategy)
            index = -1 if needs.head_bundle_is_empty else 0
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, index, True)
        elif is_tied:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(shares[0][0], soft=True)
        actor = plan.actor_class.options(**options).remote()
        self.ledger.take(shares)
        return Seat(plan, needs, shares, actor, group, actor.locate.remote() if is_tied else None)

    def _free(self, seat: Seat) -> None:
        self.ledger.give_back(seat.shares)
        if seat.group is not None:
            remove_placement_group(seat.group)
        seat.actor = seat.located = None
