"""This node's gauges and running totals."""

from __future__ import annotations

import os
from collections import Counter

from raylite._base.cgroups import read_text
from raylite._base.memory import MemoryGauge
from raylite._core.cluster.cluster import Cluster
from raylite._core.store.store import Store
from raylite._daemon.observe.event_history import now_ms
from raylite._daemon.queries.tasks import count_states
from raylite._protocol.query import Row


def measure(cluster: Cluster, store: Store, gauge: MemoryGauge) -> Row | None:
    facts, scheduler = cluster.bus.me.facts, cluster.scheduler
    if facts["role"] == "driver":
        return None
    tasks: Counter[str] = Counter()
    for _, _, states in count_states(scheduler):
        tasks.update(states)
    finished, failed = tasks.pop("FINISHED", 0), tasks.pop("FAILED", 0)
    running = tasks.pop("RUNNING", 0) + tasks.pop("RUNNING_IN_RAY_GET", 0)
    cpus, usage = os.sched_getaffinity(0), gauge.usage()
    workers = scheduler.local.workers
    idle_s, total_s = _cpu_seconds(cpus)
    return {
        "node_id": facts["node_id"],
        "node_name": facts["name"],
        "time_ms": now_ms(),
        "cpu_count": len(cpus),
        "cpu_busy_seconds": total_s - idle_s,
        "cpu_total_seconds": total_s,
        "memory_used_bytes": usage.used_bytes,
        "memory_limit_bytes": usage.limit_bytes,
        "store_used_bytes": store.used_bytes,
        "store_capacity_bytes": store.capacity_bytes,
        "spilled_bytes": store.disk_bytes,
        "object_count": len(scheduler.objects),
        "worker_count": len(workers),
        "actor_count": sum(worker.actor is not None for worker in workers),
        "tasks_pending": tasks.total(),
        "tasks_running": running,
        "tasks_finished": finished,
        "tasks_failed": failed,
    }


def _cpu_seconds(cpus: set[int]) -> tuple[float, float]:
    """Return how long these CPUs have been idle, and up."""
    names = {f"cpu{number}" for number in cpus}
    lines = (line.split() for line in read_text("/proc/stat").splitlines())
    ticks = [list(map(int, words[1:9])) for words in lines if words and words[0] in names]
    rate = os.sysconf("SC_CLK_TCK")
    return sum(sum(each[3:5]) for each in ticks) / rate, sum(map(sum, ticks)) / rate
