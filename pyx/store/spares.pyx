"""Private mappings of the arena that no array views now, kept for the next read of that place.

A new mapping takes a fault for every few pages, which doubles the time of a pass over an array. On
Linux, a private mapping follows its file in every page that it has not written. So one that has
written none is as good as new, whichever object lies there by then.
"""

cimport cython
from libc.stdint cimport uint64_t

from raylite._core.wire.layout cimport rl_now_ns
from raylite._core.wire.mapping cimport Mapping

import resource

cdef enum:
    SPARE_LIMIT = 64
    # Looking for written pages takes time for each page. It is worth that if the mapping is small,
    # or was in use for as long as reading it all would take.
    ALWAYS_CHECKED_BYTES = 2 << 20
    READ_BYTES_PER_NS = 64


cdef bint is_writable_memory_limited() except -1:
    """A private mapping counts in full against such a limit, even while it is idle."""
    with open("/proc/sys/vm/overcommit_memory", "rb") as setting:
        is_strict = int(setting.read()) == 2
    return is_strict or resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY


@cython.final
@cython.no_gc
cdef class Spares:
    def __cinit__(self, uint64_t budget_bytes):
        self.mappings = {}
        self.budget_bytes = budget_bytes

    cdef int probe(self, int arena_fd, uint64_t offset) except -1:
        """Tries a write on one page, since an emulator or sandbox may not report it."""
        cdef Mapping page
        self.has_probed = True
        try:
            page = Mapping(arena_fd, offset, 1, False)
            if page.is_unwritten() and not is_writable_memory_limited():
                page.address[0] = 0
                self.may_keep = not page.is_unwritten()
        except OSError:
            pass
        return 0

    cdef Mapping take(self, tuple key):
        cdef Mapping mapping = self.mappings.pop(key, None)
        if mapping is not None:
            self.total_bytes -= mapping.size
        return mapping

    cdef int keep(self, tuple key, Mapping mapping, uint64_t used_ns) except -1:
        cdef uint64_t worthwhile_bytes = ALWAYS_CHECKED_BYTES + used_ns * READ_BYTES_PER_NS
        if not self.may_keep or mapping.size > min(self.budget_bytes, worthwhile_bytes):
            return 0
        if key in self.mappings or not mapping.is_unwritten():
            return 0
        self.mappings[key] = mapping
        self.total_bytes += mapping.size
        while len(self.mappings) > SPARE_LIMIT or self.total_bytes > self.budget_bytes:
            self.take(list(self.mappings)[0])
        return 0

    cdef int clear(self) except -1:
        self.mappings.clear()
        self.total_bytes = 0
        return 0


@cython.final
@cython.no_gc
cdef class Loan:
    """One read's use of a private mapping."""

    def __cinit__(self, Spares spares not None, tuple key not None, Mapping mapping not None):
        self.spares = spares
        self.key = key
        self.mapping = mapping
        self.since_ns = rl_now_ns()

    def __dealloc__(self):
        if self.mapping is not None:
            self.spares.keep(self.key, self.mapping, rl_now_ns() - self.since_ns)
