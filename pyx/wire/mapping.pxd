cimport cython


@cython.final
cdef class Mapping:
    cdef char* address
    cdef readonly size_t size
    cdef size_t prepared_size
    cdef bint is_private

    cdef void prepare_to_write(self, size_t start, size_t size) noexcept nogil
    cdef bint is_unwritten(self) noexcept


cdef size_t count_private_mappings() noexcept
