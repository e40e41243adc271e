cimport cython


@cython.no_gc
cdef class Buffer:
    cdef char* data  # points to `small` until the bytes outgrow it, and then to the heap
    cdef size_t size
    cdef size_t capacity
    cdef long long[32] small  # long long, for the alignment of frames

    cdef char* extend(self, size_t count) except NULL
    cdef int append(self, const void* source, size_t count) except -1
    cdef void drop_front(self, size_t count) noexcept
