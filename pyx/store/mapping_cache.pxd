cimport cython
from libc.stdint cimport uint64_t

from raylite._core.wire.mapping cimport Mapping


@cython.final
@cython.no_gc
cdef class MappingCache:
    cdef dict mappings  # by (offset in the arena, size), oldest first
    cdef uint64_t total_bytes
    cdef uint64_t budget_bytes
    cdef bint has_probed
    cdef bint may_keep  # probe() found that writes are detected, and that no memory limit applies

    cdef int probe(self, int arena_fd, uint64_t offset) except -1
    cdef Mapping take(self, tuple key)
    cdef int keep(self, tuple key, Mapping mapping, uint64_t used_ns) except -1
    cdef int clear(self) except -1


@cython.final
@cython.no_gc
cdef class MappingLease:
    cdef MappingCache cache
    cdef tuple key
    cdef Mapping mapping
    cdef uint64_t since_ns
