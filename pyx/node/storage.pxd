cimport cython
from libc.stdint cimport uint64_t

from raylite._core.node.outbox cimport Outbox, Peer
from raylite._core.scheduler.objects cimport ObjectTable
from raylite._core.scheduler.records cimport Record
from raylite._core.store.store cimport Store
from raylite._core.wire.ids cimport IdTable
from raylite._core.wire.layout cimport rl_id, rl_value


@cython.final
cdef class Storage:
    cdef Store store
    cdef ObjectTable objects
    cdef Outbox outbox
    cdef object errors  # builds the error values: raylite._daemon.store.errors.StoreErrors

    cdef int allocate(self, Peer peer, uint64_t number, uint64_t size) except -1
    cdef int abandon(self, Peer peer, uint64_t number) except -1
    cdef int accept(self, Peer peer, Record record, const rl_value* value) except -1
    cdef list records_of(self, const rl_id* ids, size_t count)
    cdef int fetch(self, Peer peer, uint64_t number, const rl_id* id) except -1
    cdef int pull(self, Peer peer, const rl_id* id) except -1
    cdef int pin(self, IdTable pins, Record record) except -1
    cdef int unpin(self, IdTable pins, Record record) except -1
    cpdef int unpin_all(self, IdTable pins) except -1
