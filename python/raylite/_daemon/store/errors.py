"""The errors that the store gives to clients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from raylite._base.limits import describe_failure, explain_refusal
from raylite._base.memory import format_bytes
from raylite._core.scheduler.objects import error_value
from raylite._core.scheduler.records import Record
from raylite._core.scheduler.scheduler import Scheduler
from raylite._core.store.store import Store
from raylite._daemon.member.jobs import Jobs
from raylite._daemon.observe.shortages import describe_worker

_LISTED_HOLDERS = 8
_SAMPLED = 5000  # Refs and tasks that are looked at. The sizes of more are estimated from these.


class StoreErrors:
    def __init__(self, store: Store, scheduler: Scheduler, jobs: Jobs) -> None:
        self._store = store
        self._scheduler = scheduler
        self._jobs = jobs

    def full(self, size: int, error: Exception, what: str = "an object") -> bytes:
        store = self._store
        lines = [
            f"There is no room for {what} of {format_bytes(size)}: the object store is full, "
            f"and the disk cannot take more. {describe_failure('spill', error)}",
            f"The store holds {format_bytes(store.used_bytes)} of its "
            f"{format_bytes(store.capacity_bytes)} in memory, and {format_bytes(store.disk_bytes)} "
            f"on disk. {format_bytes(store.pinned_bytes)} are in use, and cannot move. Held by:",
            *(
                f"  {format_bytes(size):>10}  {holder}"
                for holder, size in self._holders().most_common(_LISTED_HOLDERS)
                if size
            ),
            "Delete refs and arrays that are no longer needed, raise object_store_memory, or "
            "point object_spilling_directory at a larger disk. Nothing has been lost.",
        ]
        return error_value("ObjectStoreFullError", "\n".join(lines))

    def unreadable(self, record: Record | None, error: Exception) -> bytes:
        object_id = "" if record is None else record.hex()
        failure = describe_failure(f"read object {object_id} back from disk", error)
        if explain_refusal(error):
            return error_value("RaySystemError", f"{failure} The object is not lost: try again.")
        message = (
            f"{failure} If the disk is failing, or something cleans that folder, set "
            "object_spilling_directory to another."
        )
        return error_value("ObjectLostError", message, {"object_id": object_id})

    def _holders(self) -> Counter[str]:
        scheduler = self._scheduler
        names = dict.fromkeys(self._jobs.drivers, "the driver")
        names |= {worker: describe_worker(worker) for worker in scheduler.local.workers}
        sizes: Counter[str] = Counter()
        total = sum(process.references.count for process in names) + scheduler.tasks.open_count
        share = min(_SAMPLED / max(total, 1), 1)
        for process, name in names.items():
            count = process.references.count
            ids = process.referenced_ids(int(count * share) + 1)
            scale = count / max(len(ids), 1) or 1
            ids += process.peer.pinned_ids()[:_SAMPLED] if process.peer else []
            size = _stored_bytes(map(scheduler.objects.lookup, ids))
            sizes[f"{name} (pid {process.pid})"] = int(size * scale)
        arguments: dict[str, list[Record]] = {}
        for job in self._jobs.known.values():
            for task in islice(job.open_tasks.walk(), int(job.open_tasks.count * share) + 1):
                records = arguments.setdefault(f"the arguments of {task.definition.name}()", [])
                records += [*(task.dependencies or ()), *(task.nested or ())]
        sizes.update({name: _stored_bytes(records) for name, records in arguments.items()})
        return sizes


def _stored_bytes(roots: Iterable[Record | None]) -> int:
    """Return the size of these objects, and of those that are nested in them, up to a limit."""
    seen = set(filter(None, roots))
    pending = list(seen)
    total = 0
    while pending:
        record = pending.pop()
        total += 0 if record.stored is None else record.value_bytes
        if record.nested and len(seen) < 2 * _SAMPLED:
            fresh = set(record.nested[:_SAMPLED]) - seen
            seen |= fresh
            pending += fresh
    return total
