"""A shared mapping of part of a file. Unlike `mmap.mmap`, it keeps no descriptor open."""

cimport cython
from libc.errno cimport ENOMEM, errno
from libc.stdint cimport SIZE_MAX, uint64_t
from posix.mman cimport (
    MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mincore, mmap, munmap,
)
from posix.unistd cimport _SC_PAGESIZE, sysconf

from os import strerror

cdef enum:
    POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, which older headers lack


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
            raise OSError(code, f"{strerror(code)} in mmap({fd=}, {offset=}, {size=})")
        self.address = <char*>address
        self.size = size

    cdef void prepare_to_write(self, size_t start, size_t size) noexcept nogil:
        """Maps new pages in one call, which is faster than a fault for each.

        That is only a hint, and old kernels refuse it. Pages are taken to be new if they lie beyond
        all that this has prepared, or if the last of them has been given back.
        """
        cdef size_t page = sysconf(_SC_PAGESIZE)
        cdef size_t end = start + size
        cdef unsigned char is_resident = 0
        if end <= self.prepared_size:
            mincore(self.address + (end - 1) // page * page, 1, &is_resident)
        if not is_resident & 1:
            madvise(self.address + start // page * page, size + start % page, POPULATE_WRITE)
            self.prepared_size = max(self.prepared_size, end)

    def __dealloc__(self):
        if self.address != NULL:
            munmap(self.address, self.size)
