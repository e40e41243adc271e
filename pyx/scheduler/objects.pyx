"""The table of objects, and their reference counts.

An object's owner node decides when it is freed. References come from processes, other nodes, open
tasks, and values with a nested ref. Freeing goes through a work list, so that a chain of any length
needs neither a deep stack nor a long turn of the loop.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from raylite._core.scheduler.chores cimport Chores
from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.packs cimport Packs, is_frozen
from raylite._core.scheduler.records cimport Member, Process, Record, Task, is_here, untracked
from raylite._core.serialization.encoder cimport encode_plain
from raylite._core.wire.ids cimport IdTable, id_from_bytes, id_to_bytes
from raylite._core.wire.layout cimport rl_id

from collections import deque
from functools import partial
from itertools import chain


cpdef bytes error_value(str kind, str message, dict fields=None):
    """The value that makes a reader raise raylite.exceptions.<kind>."""
    return encode_plain((kind, {"message": message, **(fields or {})}))


cdef bint has_copies(Record record) except -1:
    """Whether a living node is among the record's locations.

    Dead nodes are dropped from the list here, so that a node's death need not visit every record.
    """
    cdef Py_ssize_t index
    if record.locations is None:
        return False
    for index in reversed(range(len(record.locations))):
        if not (<Member>record.locations[index]).is_alive:
            lost = record.locations.pop(index)
            record.location_key = (<Member>(record.locations or [lost])[0]).key
    return len(record.locations) > 0


cdef inline int deliver(ObjectTable objects, Process process, Record record) except -1:
    if isinstance(process, Member):
        return objects.neighbours.deliver(<Member>process, record)
    return objects.effects.deliver(process, record)


@cython.final
cdef class ObjectTable:
    def __cinit__(self, Effects effects not None, Neighbours neighbours not None, uint32_t key):
        self.neighbours = neighbours
        self.last_id = rl_id(key, 0, 0)
        self.effects = effects
        self.records = IdTable()
        self.packs = Packs(effects, self.records)
        self.chores = Chores()
        self.pending_free = []
        self.unblocked = deque()
        self.freed_attachments = []

    def __len__(self):
        return self.records.count

    def lookup(self, bytes object_id):
        cdef rl_id id = id_from_bytes(object_id)
        return self.find(&id)

    def add(self, Process holder not None, bytes object_id):
        cdef rl_id id = id_from_bytes(object_id)
        cdef Record record = self.create(&id)
        self.add_reference(holder, record)
        return record

    def add_fresh(self, Process holder not None):
        cdef rl_id id = self.fresh_id()
        return self.add(holder, id_to_bytes(&id))

    def obtain(self, bytes object_id):
        """Finds or makes an id's record, which outlasts this turn only if it gets a reference."""
        cdef rl_id id = id_from_bytes(object_id)
        return self.require(&id)

    def walk(self, nodes=None):
        """Yields every record, or those whose ids the `nodes` made. Events may come in between."""
        for object_id in chain.from_iterable(self.records.batches(1, nodes)):
            record = self.lookup(object_id)
            if record is not None:
                yield record

    def holders(self, Record record not None, list processes not None):
        return [each for each in processes if (<Process?>each).references.get(&record.id)]

    cdef Record find(self, const rl_id* id):
        cdef uint64_t word = self.records.get(id)
        if is_frozen(word):
            return self.packs.thaw(id, word)
        return <Record><void*><uintptr_t>word if word else None

    cdef Record require(self, const rl_id* id):
        """Finds or makes an id's record. For a foreign id, registers with the owner node."""
        cdef Record record = self.find(id)
        if record is None:
            if id.node == self.last_id.node:
                return self.require_own(id)
            record = self.create(id)
        if record.is_foreign and not record.registered_key:
            self.neighbours.register(record)
            self._offer_for_eviction(record)
            self.free_if_unreferenced(record)
        return record

    cdef Record require_own(self, const rl_id* id):
        """The record of an id that this node owns. An unknown id becomes an ObjectLostError."""
        cdef Record record = self.find(id)
        if record is None:
            record = self.create(id)
            record.is_foreign = False
            name = id_to_bytes(id).hex()
            message = (
                f"Object {name} is unknown to this node. Its ref was pickled outside raylite, in "
                "a session or by a job that has since ended. Create the object again, or keep "
                "its ref in a detached actor."
            )
            lost = error_value("ObjectLostError", message, {"object_id": name})
            self.complete(record, lost, None, None, True)
            self.free_if_unreferenced(record)
        return record

    cdef rl_id fresh_id(self) noexcept:
        self.last_id.serial += 1
        return self.last_id

    cdef Record create(self, const rl_id* id):
        cdef Record record = Record.__new__(Record)
        if self.records.get(id):
            raise ValueError(f"The id {id_to_bytes(id).hex()} is in use already.")
        record.id = id[0]
        record.is_foreign = id.node != self.last_id.node
        self.records.set(id, <uintptr_t><void*>record)
        Py_INCREF(record)
        return record

    cpdef int add_reference(self, Process process, Record record) except -1:
        process.references.increment(&record.id)
        record.ref_count += 1
        return 0

    cpdef int remove_reference(self, Process process, Record record) except -1:
        if record is not None and process.references.decrement(&record.id):
            self.release(record)
        return 0

    cpdef int remove_all_references(self, Process process) except -1:
        cdef IdTable references = process.references
        if references.count:
            process.references = IdTable()
            self.chores.start(self._remove_references(references))
        return 0

    def _remove_references(self, IdTable references):
        cdef Record record
        cdef rl_id id
        for batch in references.batches(self.chores.batch_size):
            for object_id in batch:
                id = id_from_bytes(object_id)
                record = self.find(&id)
                record.ref_count -= references.get(&id) - 1
                self.release(record)
                references.remove(&id)
            if references.count:
                yield

    cdef int release(self, Record record) except -1:
        assert record.ref_count, "an object was released too often"
        record.ref_count -= 1
        if record.ref_count:
            self._offer_for_eviction(record)  # Packs may have passed over it for this reference
        return self.free_if_unreferenced(record)

    cdef inline void _offer_for_eviction(self, Record record) noexcept:
        if record.older == NULL and (
            record.offset == 0 if record.data is not None
            else record.pack is not None or record.is_foreign
        ):
            self.packs.list_resident(record, False)

    cdef int stop_keeping(self, Record record) except -1:
        if record.is_kept:
            record.is_kept = False
            self.free_if_unreferenced(record)
        return 0

    cdef int free_if_unreferenced(self, Record record) except -1:
        """Lists a record with no references for collect(), which frees it unless it gains one."""
        if record.ref_count == 0 and not record.is_pending_free:
            record.is_pending_free = True
            self.pending_free.append(record)
        return 0

    cdef int release_each(self, list records) except -1:
        if records is None:
            return 0
        if len(records) > self.chores.batch_size:
            self.chores.for_each(records, self._release)
            return 0
        for record in records:
            self.release(<Record>record)
        return 0

    def _release(self, Record record):
        self.release(record)

    cpdef int watch(self, Process process, Record record) except -1:
        if record.is_foreign and not (record.is_ready or record.is_watched):
            self.neighbours.watch(record)
        if record.is_ready:
            deliver(self, process, record)
        elif record.watcher is None or record.watcher is process:
            record.watcher = process
        elif record.other_watchers is None:
            record.other_watchers = [process]
        elif process not in record.other_watchers:
            record.other_watchers.append(process)
        return 0

    cpdef int complete(
        self, Record record, bytes data, object blob, list nested, bint is_error
    ) except -1:
        """Makes a record ready. With neither `data` nor `blob`, the value is on another node.

        A task that runs again completes its results again. A record that has a value keeps it, but
        a record whose value is only on other nodes gains a copy here.
        """
        cdef Task task
        cdef Process watcher = record.watcher
        if record.is_ready and (
            is_here(record) or (has_copies(record) and (blob is None or blob.size != record.size))
        ):
            return 0 if blob is None else self.effects.discard(blob)
        record.is_ready = True
        if nested is not None:
            add_reference_to_each(nested)
            record.nested = untracked(nested if record.nested is None else record.nested + nested)
        self.fill(record, data, blob, is_error)
        if watcher is not None and watcher.references.get(&record.id):
            deliver(self, watcher, record)
        if record.other_watchers is not None:
            for watcher in record.other_watchers:
                if watcher.references.get(&record.id):
                    deliver(self, watcher, record)
        if record.dependents is not None:
            for task in record.dependents:
                task.missing_count -= 1
                if task.missing_count == 0:
                    self.unblocked.append(task)
        record.watcher = record.other_watchers = record.dependents = None
        return 0

    cdef int fill(self, Record record, bytes data, object blob, bint is_error) except -1:
        self.packs.unlist(record)
        record.is_error = is_error
        record.is_unread &= is_error
        record.data = data
        record.blob = blob
        if data is not None:
            self.packs.inline_bytes += len(data)
        self._offer_for_eviction(record)
        return self.neighbours.filled(record) if record.is_wanted else 0

    cdef bint collect(self) except -1:
        """Frees a batch of records that have no references. Returns whether more may remain."""
        cdef Py_ssize_t budget = 2 * self.chores.batch_size  # more than a chore's step can release
        cdef Record record
        while self.pending_free and budget:
            budget -= 1
            record = self.pending_free.pop()
            record.is_pending_free = False
            if record.ref_count:
                continue
            if record.registered_key or record.locations or record.lineage is not None:
                self.neighbours.release_remote(record)
            if record.is_kept:
                continue
            self.records.remove(&record.id)
            Py_DECREF(record)
            if record.blob is not None:
                self.effects.discard(record.blob)
            if record.is_error and record.is_unread and is_here(record):
                self.packs.read(record, partial(self._report_unread, record.producer_label))
            self.packs.forget(record)
            self.release_each(record.nested)
            if record.attachment is not None:
                self.freed_attachments.append(record.attachment)
            record.nested = record.attachment = record.dependents = None
        return len(self.pending_free) > 0

    def _report_unread(self, tuple label, bytes error, _is_error):
        self.effects.report_unread(label, error)
