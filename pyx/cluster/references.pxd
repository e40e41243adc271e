cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.objects cimport ObjectTable
from raylite._core.scheduler.records cimport Member, Record


@cython.final
cdef class References:
    cdef MessageBus bus
    cdef ObjectTable objects

    cdef int register(self, Record record) except -1
    cdef int release_remote(self, Record record) except -1
    cdef int watch(self, Record record) except -1
    cdef int send_ready(self, Member member, Record record) except -1
    cdef tuple describe(self, Record record, size_t limit)
    cdef Record learn(self, Record record, bytes data, bint is_error, size, location_key)
    cdef int owner_gone(self, Record record, Member owner) except -1
    cdef Record own(self, bytes object_id)
