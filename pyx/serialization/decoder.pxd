cimport cython
from libc.stdint cimport uint64_t

from raylite._core.wire.cursor cimport Cursor
from raylite._core.wire.ids cimport Resolver


@cython.final
@cython.no_gc
cdef class Decoder:
    cdef const char* start
    cdef Cursor cursor
    cdef object owner  # keeps the bytes alive; arrays keep it alive in turn
    cdef bint copies_arrays  # since the bytes will be read again, or by others
    cdef Resolver resolver  # None reads builtin types only, and so never unpickles
    cdef list dependencies  # the values of a task's dependencies, or None

    cdef object read(self, int depth)
    cdef bint at_end(self) noexcept
    cdef uint64_t _word(self) except? 0
    cdef uint64_t _count(self) except? 0
    cdef object _view(self, const char* address, uint64_t size)
    cdef object _aligned(self)
    cdef object _pickle(self)


cdef Decoder decoder_over(const char* data, size_t size, object owner, Resolver resolver)
cdef size_t count_copied_bytes() noexcept
cpdef object decode_plain(bytes data)
