"""What a cluster is doing and has done: its nodes, jobs, actors, tasks and objects."""

from raylite.util.state._lists import (
    get_actor,
    get_job,
    get_node,
    get_objects,
    get_placement_group,
    get_task,
    get_worker,
    list_actors,
    list_jobs,
    list_node_stats,
    list_nodes,
    list_objects,
    list_placement_groups,
    list_problems,
    list_tasks,
    list_workers,
)
from raylite.util.state._logs import get_log, list_logs
from raylite.util.state._stacks import get_stacks
from raylite.util.state._summaries import summarize_actors, summarize_objects, summarize_tasks

__all__ = [
    "get_actor",
    "get_job",
    "get_log",
    "get_node",
    "get_objects",
    "get_placement_group",
    "get_stacks",
    "get_task",
    "get_worker",
    "list_actors",
    "list_jobs",
    "list_logs",
    "list_node_stats",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_problems",
    "list_tasks",
    "list_workers",
    "summarize_actors",
    "summarize_objects",
    "summarize_tasks",
]
