cimport cython


@cython.final
cdef class Mapping:
    cdef char* address
    cdef readonly size_t size
