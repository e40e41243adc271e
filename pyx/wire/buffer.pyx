"""A growable run of bytes that needs no allocation while it is short."""

cimport cython
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memmove

cdef enum:
    KEPT_BYTES = 512 * 1024  # a buffer that empties frees its memory if its capacity is above this


@cython.no_gc
cdef class Buffer:
    def __cinit__(self):
        self.data = <char*>self.small
        self.capacity = sizeof(self.small)

    def __dealloc__(self):
        if self.data != <char*>self.small:
            free(self.data)

    cdef char* extend(self, size_t count) except NULL:
        """Adds `count` unset bytes, and returns their address. Earlier pointers become invalid."""
        cdef size_t needed = self.size + count
        cdef bint was_small = self.data == <char*>self.small
        cdef size_t capacity
        cdef char* grown
        if needed < count:
            raise MemoryError()
        if needed > self.capacity:
            capacity = max(needed, self.capacity * 2)
            grown = <char*>realloc(NULL if was_small else self.data, capacity)
            if grown == NULL:
                raise MemoryError()
            if was_small:
                memcpy(grown, self.data, self.size)
            self.data = grown
            self.capacity = capacity
        self.size = needed
        return self.data + needed - count

    cdef int append(self, const void* source, size_t count) except -1:
        memcpy(self.extend(count), source, count)
        return 0

    cdef void drop_front(self, size_t count) noexcept:
        self.size -= count
        memmove(self.data, self.data + count, self.size)
        if self.size == 0 and self.capacity > KEPT_BYTES:
            free(self.data)
            self.data = <char*>self.small
            self.capacity = sizeof(self.small)
