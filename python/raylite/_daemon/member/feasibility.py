"""Which nodes and bundles a kind of work may run on."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from raylite._core.cluster.bus import MessageBus
from raylite._core.scheduler.records import Member, SchedulingClass
from raylite._core.scheduler.resources import Resources
from raylite._protocol.constraints import NODE_ID_LABEL, matches

# The sites that are large enough, by node; and the error, if there never will be any.
FeasibleNodes = tuple[dict["Member", list["Resources"]], tuple[str, str] | None]


def allowed_sites(
    bus: MessageBus, scheduling_class: SchedulingClass, exempt: Container[Member] = ()
) -> dict[Member, dict[Any, Resources]]:
    """Return the sites that the work's constraint allows, whatever their size."""
    group, selector, _ = scheduling_class.constraint or (None, (), None)
    allowed = {}
    for member in bus.living():
        facts = member.facts
        if (
            (member.is_draining and member not in exempt)
            or facts["role"] == "driver"
            or not matches(selector, facts["labels"])
        ):
            continue
        sites = {name: site for name, site in member.sites.items() if _is_in(name, group)}
        if sites:
            allowed[member] = sites
    return allowed


def find_feasible_nodes(
    bus: MessageBus, is_removed: Callable[[bytes], bool], scheduling_class: SchedulingClass
) -> FeasibleNodes:
    shape = scheduling_class.shape
    group, _, preference = scheduling_class.constraint or (None, (), None)
    candidates = _large_sites(bus, scheduling_class, ())
    if not candidates and group is not None and not scheduling_class.is_for_actors:
        # A bundle moves only after its node's drain, which may be waiting for this very task.
        blocked = {member for member in bus.living() if member.is_drain_blocked}
        candidates = _large_sites(bus, scheduling_class, blocked)
    # For a remote task, the owner node has already applied the preference.
    if scheduling_class.owner_node is None:
        # A drain waits for running tasks, which may need this work. So as a last resort it runs
        # here.
        if bus.me.is_draining and not candidates:
            candidates = _large_sites(bus, scheduling_class, [bus.me])
        preferred = []
        if isinstance(preference, tuple):
            preferred = [each for each in candidates if matches(preference, each.facts["labels"])]
            unseen = (each for each in bus.living() if not each.sites)
            if not preferred and any(matches(preference, each.facts["labels"]) for each in unseen):
                return {}, None  # A matching node has not sent its first view yet.
        elif isinstance(preference, int) and all(
            len(site.total().keys() - shape.amounts.keys()) > preference
            for sites in candidates.values()
            for site in sites
        ):
            candidates = {}  # The node with the best bundle has not told of it yet.
        if not preferred and scheduling_class.is_for_actors and not shape.amounts:
            # Users give a node no CPUs to keep work off it, so prefer nodes that have some.
            preferred = [each for each in candidates if "CPU" in each.sites[None].total()]
        candidates = {member: candidates[member] for member in preferred} or candidates
    return candidates, None if candidates else _refusal(bus, is_removed, scheduling_class)


def _large_sites(
    bus: MessageBus, scheduling_class: SchedulingClass, exempt: Container[Member]
) -> dict[Member, list[Resources]]:
    return {
        member: large
        for member, sites in allowed_sites(bus, scheduling_class, exempt).items()
        if (
            large := [
                site for site in sites.values() if site.room_for(scheduling_class.shape, True)
            ]
        )
    }


def _is_in(site: tuple[bytes, int] | None, group: tuple[bytes, int, bool] | None) -> bool:
    if site is None or group is None:
        return site is None and group is None
    return site[0] == group[0] and group[1] in (-1, site[1])


def _refusal(
    bus: MessageBus, is_removed: Callable[[bytes], bool], scheduling_class: SchedulingClass
) -> tuple[str, str] | None:
    group, selector, _ = scheduling_class.constraint or (None, (), None)
    what = "Actor" if scheduling_class.is_for_actors else "Task"
    if group is not None and is_removed(group[0]):
        return f"{what}PlacementGroupRemoved", f"Its placement group {group[0].hex()} was removed."
    for label, is_negated, values in selector:
        if label != NODE_ID_LABEL or is_negated or not values:
            continue
        named = [m for m in bus.members.values() if m.facts and m.facts["node_id"] in values]
        if any(member.is_alive and not member.sites for member in named):
            return None  # A matching node has not sent its first view yet.
        problems = [_why_not(member, scheduling_class) for member in named]
        problem = "; ".join(problems) or f"there is no node {' or '.join(values)}"
        return (
            f"{what}UnschedulableError",
            f"It is bound to a node, and {problem}. Choose another, or pass soft=True.",
        )
    return None


def _why_not(member: Member, scheduling_class: SchedulingClass) -> str:
    if not member.is_alive:
        return f"the {member} is dead: {member.reason}"
    if member.is_draining:
        return f"the {member} is being drained"
    return f"the {member} cannot offer {scheduling_class.shape.amounts}"
