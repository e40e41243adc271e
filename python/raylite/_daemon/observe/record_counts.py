"""How many records of each kind the daemon keeps. A count that does not come back is a leak."""

from __future__ import annotations

from raylite._core.store.store import Store
from raylite._daemon.member.agent import Agent


def count_records(agent: Agent, store: Store) -> dict[str, int]:
    scheduler = agent.cluster.scheduler
    # Each process keeps a bounded cache of the methods that it has called. Those definitions are no
    # leak.
    return {
        "objects": len(scheduler.objects) - scheduler.method_count,
        "inline_bytes": scheduler.objects.packs.inline_bytes,
        "tasks": scheduler.tasks.open_count,
        "actors": len(scheduler.actors.living),
        "workers": len(scheduler.local.workers),
        "blobs": store.blob_count,
        "pinned_bytes": store.pinned_bytes,
        "disk_bytes": store.disk_bytes,
        "known_nodes": len(agent.bus.members),
        "known_jobs": len(agent.jobs.known),
        "routes": agent.cluster.count_routes(),
    }
