"""The cluster's nodes and their resources."""

from __future__ import annotations

from types import SimpleNamespace

from raylite import available_resources, cluster_resources, nodes
from raylite.util import get_node_ip_address

__all__ = [
    "available_resources",
    "available_resources_per_node",
    "cluster_resources",
    "current_node_id",
    "node_ids",
    "nodes",
    "state",
    "total_resources_per_node",
]


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return _per_node("Available")


def total_resources_per_node() -> dict[str, dict[str, float]]:
    return _per_node("Resources")


def current_node_id() -> str:
    """Return the resource that only this machine's nodes have."""
    return f"node:{get_node_ip_address()}"


def node_ids() -> list[str]:
    return [f"node:{node['NodeManagerAddress']}" for node in nodes() if node["Alive"]]


def _per_node(key: str) -> dict[str, dict[str, float]]:
    return {
        node["NodeID"]: {name: amount for name, amount in node[key].items() if amount}
        for node in nodes()
        if node["Alive"]
    }


state = SimpleNamespace(
    available_resources=available_resources,
    available_resources_per_node=available_resources_per_node,
    _available_resources_per_node=available_resources_per_node,
    cluster_resources=cluster_resources,
    node_table=nodes,
    total_resources_per_node=total_resources_per_node,
)
