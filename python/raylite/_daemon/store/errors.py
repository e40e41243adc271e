"""The errors that the store gives to clients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from raylite._base.limits import describe_failure, explain_refusal
from raylite._base.memory import format_bytes
from raylite._core.scheduler.objects import error_value
from raylite._core.scheduler.records import Record
from raylite._core.scheduler.scheduler import Scheduler
from raylite._core.store.store import Store
from raylite._daemon.member.jobs import Jobs
from raylite._daemon.observe.shortages import describe_worker

_LISTED_HOLDERS = 8


class StoreErrors:
    def __init__(self, store: Store, scheduler: Scheduler, jobs: Jobs) -> None:
        self._store = store
        self._scheduler = scheduler
        self._jobs = jobs

    def full(self, size: int, error: Exception) -> bytes:
        store = self._store
        lines = [
            f"There is no room for an object of {format_bytes(size)}: the object store is full, "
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

    def unreadable(self, record: Record, error: Exception) -> bytes:
        failure = describe_failure(f"read object {record.hex()} back from disk", error)
        if explain_refusal(error):
            return error_value("RaySystemError", f"{failure} The object is not lost: try again.")
        message = (
            f"{failure} If the disk is failing, or something cleans that folder, set "
            "object_spilling_directory to another."
        )
        return error_value("ObjectLostError", message, {"object_id": record.hex()})

    def _holders(self) -> Counter[str]:
        scheduler = self._scheduler
        names = dict.fromkeys(self._jobs.drivers, "the driver")
        names |= {worker: describe_worker(worker) for worker in scheduler.local.workers}
        referenced: dict[str, set[Record | None]] = {}
        for process, name in names.items():
            ids = process.referenced_ids() + (process.peer.pinned_ids() if process.peer else [])
            referenced[f"{name} (pid {process.pid})"] = set(map(scheduler.objects.lookup, ids))
        for record in scheduler.objects.all_records():
            if (task := record.task) is not None:
                records = referenced.setdefault(f"the arguments of {task.definition.name}()", set())
                records.update(task.dependencies or (), task.nested or ())
        return Counter({name: _stored_bytes(records) for name, records in referenced.items()})


def _stored_bytes(roots: Iterable[Record | None]) -> int:
    """Return the size of these objects, and of all that is nested in them."""
    pending = [record for record in roots if record is not None]
    seen = set(pending)
    total = 0
    while pending:
        record = pending.pop()
        total += 0 if record.blob is None else record.blob.size
        fresh = set(record.nested or ()) - seen
        seen |= fresh
        pending += fresh
    return total
