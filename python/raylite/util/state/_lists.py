"""The `list_` and `get_` functions. All of one family take the same arguments."""

from __future__ import annotations

from itertools import islice
from typing import Any, Protocol, TypeVar

from raylite._base.validators import require
from raylite._core.client.refs import ObjectRef
from raylite.util.state import _sources, common
from raylite.util.state._asking import Filters, Rows, make_query

R = TypeVar("R", bound=common.StateSchema)
R_co = TypeVar("R_co", bound=common.StateSchema, covariant=True)

_LIST_ARGUMENTS = """

    Args:
        address: The cluster; by default this program's, or else "auto".
        filters: Such as `[("state", "=", "FAILED")]`, with "=" or "!=". All must hold.
        limit: The most rows to return.
        timeout: Seconds that the nodes have to answer.
        detail: Fills in `error_message` and `waiting_for`.
        raise_on_missing_output: With False, a silent node is a warning, and is in `.gaps`.
        search: Text that some column must contain.
"""


class _Lister(Protocol[R]):
    def __call__(
        self,
        address: str | None = None,
        filters: Filters = None,
        limit: int = 100,
        timeout: float = 30,
        detail: bool = False,
        raise_on_missing_output: bool = True,
        *,
        search: str | None = None,
    ) -> Rows[R]: ...


class _Getter(Protocol[R_co]):
    def __call__(self, id: Any, address: str | None = None, timeout: float = 30) -> R_co | None: ...


def _lister(schema: type[R], gather: _sources.Gatherer, summary: str) -> _Lister[R]:
    def list_rows(
        address: str | None = None,
        filters: Filters = None,
        limit: int = 100,
        timeout: float = 30,
        detail: bool = False,
        raise_on_missing_output: bool = True,
        _explain: bool = False,
        *,
        search: str | None = None,
    ) -> Rows[R]:
        query = make_query(schema.columns(), filters, search, limit, detail)
        with _sources.reach(address, timeout, raise_on_missing_output) as source:
            rows = gather(source, query)
        if gather not in (_sources.tasks, _sources.objects):  # The nodes have filtered these rows.
            rows = list(filter(query.matches, rows))
        return Rows((schema(**row) for row in islice(rows, limit)), source.gaps)

    list_rows.__name__ = list_rows.__qualname__ = f"list_{gather.__name__}"
    list_rows.__doc__ = summary + _LIST_ARGUMENTS
    return list_rows


def _getter(list_rows: _Lister[R], noun: str) -> _Getter[R]:
    def get(
        id: Any, address: str | None = None, timeout: float = 30, _explain: bool = False
    ) -> R | None:
        rows = list_rows(address, [(f"{noun}_id", "=", _hex(id))], 1, timeout, detail=True)
        return rows[0] if rows else None

    get.__name__ = get.__qualname__ = f"get_{noun}"
    get.__doc__ = f"Return the latest of the {noun} with this id in detail, or None."
    return get


def _hex(id: Any) -> str:
    require("id", id, (str, ObjectRef), "an id in hexadecimal")
    return id if isinstance(id, str) else str(id.hex())


list_nodes = _lister(common.NodeState, _sources.nodes, "List the nodes, oldest first.")
list_tasks = _lister(
    common.TaskState, _sources.tasks, "List attempts: running, waiting, then the latest to end."
)
list_actors = _lister(common.ActorState, _sources.actors, "List the actors, living ones first.")
list_objects = _lister(common.ObjectState, _sources.objects, "List the objects, largest first.")
list_workers = _lister(common.WorkerState, _sources.workers, "List drivers and workers.")
list_jobs = _lister(common.JobState, _sources.jobs, "List the jobs, running ones first.")
list_placement_groups = _lister(
    common.PlacementGroupState, _sources.placement_groups, "List the placement groups."
)
list_problems = _lister(
    common.Problem, _sources.problems, "List what is wrong now, then what has gone wrong lately."
)
list_node_stats = _lister(
    common.NodeStats, _sources.node_stats, "List each living node's gauges and running totals."
)

get_node = _getter(list_nodes, "node")
get_task = _getter(list_tasks, "task")
get_actor = _getter(list_actors, "actor")
get_worker = _getter(list_workers, "worker")
get_placement_group = _getter(list_placement_groups, "placement_group")


def get_job(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> common.JobState | None:
    """Return the job with this id or submission id, or None."""
    jobs = list_jobs(address, None, 100_000, timeout, search=_hex(id))
    return next((job for job in jobs if id in (job.job_id, job.submission_id)), None)


def get_objects(
    id: Any, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> list[common.ObjectState]:
    """Return a row for each node that has a copy of this object or a reference to it."""
    return list_objects(address, [("object_id", "=", _hex(id))], 100_000, timeout)
