cimport cython
from libc.stdint cimport uint64_t

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.objects cimport ObjectTable
from raylite._core.scheduler.records cimport Member, Record


@cython.final
cdef class References:
    cdef MessageBus bus
    cdef ObjectTable objects
    cdef dict wanted_values  # by Member: a deque of the records whose small values it waits for
    cdef uint64_t reading_bytes  # of the values that are being read from their packs, to be sent

    cdef int register(self, Record record) except -1
    cdef int release_remote(self, Record record) except -1
    cdef int watch(self, Record record) except -1
    cdef int send_ready(self, Member member, Record record) except -1
    cdef int send_value(self, Member member, Record record) except -1
    cdef int send_values(self) except -1
    cdef bint can_send_values(self) except -1
    cdef inline bint _has_room(self, Member member) noexcept
    cdef tuple describe(self, Record record, size_t limit)
    cdef Record learn(self, Record record, bytes data, bint is_error, size, location_key)
    cdef int owner_gone(self, Record record, Member owner) except -1
    cdef Record own(self, bytes object_id)
