"""The cluster's state, as programs for Ray 0.5 and 0.6 ask for it. Newer ones use `nodes`."""

from __future__ import annotations

from typing import Any

from raylite._api.objects import available_resources, cluster_resources, nodes

__all__ = ["available_resources", "client_table", "cluster_resources"]


def client_table() -> list[dict[str, Any]]:
    """Describe each node. `IsInsertion` is False for a dead one."""
    return [
        {
            "ClientID": node["NodeID"],
            "IsInsertion": node["Alive"],
            "NodeManagerAddress": node["NodeManagerAddress"],
            "NodeManagerPort": node["NodeManagerPort"],
            "ObjectManagerPort": node["NodeManagerPort"],
            "ObjectStoreSocketName": "",
            "RayletSocketName": "",
            "Resources": {"CPU": 0.0, "GPU": 0.0, **node["Resources"]},
        }
        for node in nodes()
    ]
