"""Placement groups, scheduling strategies and other tools around the core."""

from __future__ import annotations

from raylite import _runtime
from raylite.util import scheduling_strategies

# As in Ray, the function hides its module here; `from raylite.util.placement_group import` works.
from raylite.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

__all__ = [
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
    "scheduling_strategies",
]


def get_node_ip_address() -> str:
    """Return the address that this node is known by, or, before `init`, would be as a head."""
    if _runtime.current is not None:
        return str(_runtime.current.node["ip"])
    from raylite._cluster.addresses import default_ip

    return default_ip()
