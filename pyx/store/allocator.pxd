cimport cython
from libc.stdint cimport uint64_t

cdef enum:
    BIN_COUNT = 64


@cython.final
@cython.no_gc
cdef class Block:
    cdef readonly uint64_t offset
    cdef readonly uint64_t size
    cdef bint is_free
    cdef bint is_dirty  # the block may have pages of memory behind it
    # Borrowed pointers: the allocator owns one Python reference to every block. `before` and
    # `after` are the neighbours in the arena, and the other two link the free blocks of one bin.
    cdef void* before
    cdef void* after
    cdef void* previous_free
    cdef void* next_free


@cython.final
cdef class Allocator:
    cdef readonly uint64_t capacity_bytes
    cdef readonly uint64_t used_bytes
    cdef void* first
    cdef void* bins[BIN_COUNT]  # free blocks, by the highest bit of their size

    cpdef Block allocate(self, uint64_t size)
    cpdef int free(self, Block block, bint is_dirty=*) except -1
    cpdef list take_dirty(self, uint64_t smallest_bytes)
    cdef Block _best_fit(self, uint64_t size)
    cdef void _add_to_bin(self, Block block) noexcept
    cdef void _remove_from_bin(self, Block block) noexcept
    cdef void _absorb_next(self, Block block) noexcept
