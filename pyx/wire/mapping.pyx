"""A shared mapping of part of a file. Unlike `mmap.mmap`, it keeps no descriptor open."""

cimport cython
from libc.errno cimport ENOMEM, errno
from libc.stdint cimport SIZE_MAX, uint64_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap

from os import strerror


@cython.final
cdef class Mapping:
    def __cinit__(self, int fd, uint64_t offset, uint64_t size, bint writable):
        cdef int protection = PROT_READ | PROT_WRITE if writable else PROT_READ
        cdef void* address = MAP_FAILED
        cdef int code = ENOMEM
        if size <= SIZE_MAX // 2:
            address = mmap(NULL, size, protection, MAP_SHARED, fd, offset)
            code = errno
        if address == MAP_FAILED:
            raise OSError(code, f"{strerror(code)} in mmap(size={size}, offset={offset})")
        self.address = <char*>address
        self.size = size

    def __dealloc__(self):
        if self.address != NULL:
            munmap(self.address, self.size)
