cimport cython

from raylite._core.scheduler.chores cimport Chores
from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.packs cimport Packs
from raylite._core.scheduler.records cimport Process, Record
from raylite._core.wire.ids cimport IdTable
from raylite._core.wire.layout cimport rl_id


@cython.final
cdef class ObjectTable:
    cdef Effects effects
    cdef Neighbours neighbours
    cdef rl_id last_id  # the last id that the daemon itself chose; its `node` is this node's key
    # By id: a Record, to which the table owns a Python reference, or a frozen one (see packs.pyx).
    cdef IdTable records
    cdef readonly Packs packs
    cdef readonly Chores chores
    cdef list pending_free  # records whose ref_count fell to 0; collect() frees those still at 0
    cdef object unblocked  # a deque of the tasks whose last missing argument has come
    # The Actors and Definitions of freed records, for Scheduler.collect_garbage.
    cdef list freed_attachments

    cdef Record find(self, const rl_id* id)
    cdef Record require(self, const rl_id* id)
    cdef Record require_own(self, const rl_id* id)
    cdef rl_id fresh_id(self) noexcept
    cdef Record create(self, const rl_id* id)
    cpdef int add_reference(self, Process process, Record record) except -1
    cpdef int remove_reference(self, Process process, Record record) except -1
    cpdef int remove_all_references(self, Process process) except -1
    cdef int release(self, Record record) except -1
    cdef inline void _offer_for_eviction(self, Record record) noexcept
    cdef int free_if_unreferenced(self, Record record) except -1
    cdef int stop_keeping(self, Record record) except -1
    cdef int release_each(self, list records) except -1
    cpdef int watch(self, Process process, Record record) except -1
    cpdef int complete(
        self, Record record, bytes data, object blob, list nested, bint is_error
    ) except -1
    cdef int fill(self, Record record, bytes data, object blob, bint is_error) except -1
    cdef bint collect(self) except -1


cdef inline void add_reference_to_each(list records):
    if records is not None:
        for record in records:
            (<Record>record).ref_count += 1


cdef bint has_copies(Record record) except -1
cpdef bytes error_value(str kind, str message, dict fields=*)
