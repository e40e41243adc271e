cimport cython


@cython.final
cdef class Mapping:
    cdef char* address
    cdef readonly size_t size
    cdef size_t prepared_size

    cdef void prepare_to_write(self, size_t start, size_t size) noexcept nogil
