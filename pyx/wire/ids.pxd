cimport cython
from libc.stdint cimport uintptr_t

from raylite._core.wire.layout cimport rl_id


ctypedef struct IdSlot:
    rl_id id
    uintptr_t value  # 0 marks an empty slot


@cython.no_gc
cdef class Identified:
    cdef rl_id id


cdef class Resolver:
    cdef object resolve(self, const rl_id* id)


@cython.final
cdef class IdTable:
    cdef IdSlot* slots
    cdef size_t capacity  # a power of two
    cdef readonly size_t count

    cdef uintptr_t get(self, const rl_id* id) noexcept
    cdef int set(self, const rl_id* id, uintptr_t value) except -1
    cdef void remove(self, const rl_id* id) noexcept
    cdef int increment(self, const rl_id* id) except -1
    cdef bint decrement(self, const rl_id* id) noexcept
    cdef list keys(self)
    cdef IdSlot* _find(self, const rl_id* id) noexcept
    cdef void _vacate(self, IdSlot* slot) noexcept
    cdef bint _resize(self, size_t capacity) noexcept


cdef bytes id_to_bytes(const rl_id* id)
cdef rl_id id_from_bytes(bytes object_id) except *
