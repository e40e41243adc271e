cimport cython
from libc.stdint cimport uint64_t

from raylite._core.wire.layout cimport rl_id


cdef extern from *:
    # A bint that takes one byte, for the fields of numerous objects.
    ctypedef bint flag "_Bool"

cdef enum:
    PAGE_IDS = 64

# The entries for PAGE_IDS consecutive ids.
ctypedef struct IdPage:
    rl_id first  # its serial is a multiple of PAGE_IDS
    uint64_t mask  # bit n is set if the id `first + n` has a value; 0 marks an empty slot
    uint64_t* values  # one for each set bit, in order; NULL for as long as all are 1


@cython.no_gc
cdef class Identified:
    cdef rl_id id


cdef class Resolver:
    cdef object resolve(self, const rl_id* id)


@cython.final
cdef class IdTable:
    cdef IdPage* pages
    cdef size_t capacity  # of `pages`: a power of two
    cdef size_t page_count
    cdef readonly size_t count

    cdef uint64_t get(self, const rl_id* id) noexcept
    cdef int set(self, const rl_id* id, uint64_t value) except -1
    cdef void remove(self, const rl_id* id) noexcept
    cdef int increment(self, const rl_id* id) except -1
    cdef bint decrement(self, const rl_id* id) noexcept
    cdef list keys(self, size_t limit)
    cdef inline IdPage* _find(self, const rl_id* id) noexcept
    cdef IdPage* _page(self, const rl_id* id) except NULL
    cdef uint64_t* _entry(self, const rl_id* id) except NULL
    cdef inline void _mark(self, IdPage* page, const rl_id* id) noexcept
    cdef void _erase(self, IdPage* page, uint64_t bit) noexcept
    cdef void _vacate(self, IdPage* page) noexcept
    cdef bint _resize(self, size_t capacity) noexcept


cdef bytes id_to_bytes(const rl_id* id)
cdef rl_id id_from_bytes(bytes object_id) except *
