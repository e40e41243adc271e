"""A client's mappings of the store.

The arena is mapped in aligned windows, which are kept, since copying into pages that are
already mapped is several times faster. A budget bounds what is kept, so a 32-bit process never
maps the whole store. Readers get their own read-only windows: a stray write through an array
view faults instead of corrupting an object.
"""

cimport cython
from libc.stdint cimport uint64_t

from raylite._core.wire.layout cimport RL_IN_FILE, rl_value
from raylite._core.wire.mapping cimport Mapping

import os
import resource


@cython.final
cdef class Windows:
    def __cinit__(self, int arena_fd, uint64_t arena_bytes, str spill_folder):
        self.arena_fd = arena_fd
        self.arena_bytes = arena_bytes
        self.spill_folder = spill_folder
        self.cached = {}
        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if sizeof(void*) == 8 and limit == resource.RLIM_INFINITY:
            self.grain_bytes, self.budget_bytes = 1ULL << 30, 1ULL << 42
        else:
            self.grain_bytes, self.budget_bytes = 16 << 20, 256 << 20

    def close(self):
        self.arena_fd = -1
        self._clear()

    def _clear(self):
        """Forgets all windows. Those that array views still use stay mapped until the views go."""
        self.cached.clear()
        self.cached_bytes = 0

    cdef Mapping open(self, const rl_value* value, bint writable, char** address):
        """Sets `address` to a located value's bytes, valid while the result lives."""
        cdef uint64_t start = value.place - value.place % self.grain_bytes
        cdef uint64_t end = value.place + value.size
        cdef Mapping mapping
        if value.form == RL_IN_FILE:
            fd = os.open(
                f"{self.spill_folder}/{value.place}", os.O_RDWR if writable else os.O_RDONLY
            )
            try:
                mapping = Mapping(fd, 0, value.size, writable)
            finally:
                os.close(fd)
            address[0] = mapping.address
            return mapping
        try:
            mapping = self._window(
                start, min(end + -end % self.grain_bytes, self.arena_bytes), writable
            )
        except OSError:
            self._clear()
            start = value.place - value.place % resource.getpagesize()
            mapping = Mapping(self.arena_fd, start, end - start, writable)
        address[0] = mapping.address + (value.place - start)
        return mapping

    cdef Mapping _window(self, uint64_t start, uint64_t end, bint writable):
        key = (start, end, writable)
        cdef Mapping mapping = self.cached.get(key)
        if mapping is None:
            while self.cached and self.cached_bytes + (end - start) > self.budget_bytes:
                mapping = self.cached.pop(next(iter(self.cached)))
                self.cached_bytes -= mapping.size
            mapping = Mapping(self.arena_fd, start, end - start, writable)
            if mapping.size <= self.budget_bytes:
                self.cached[key] = mapping
                self.cached_bytes += mapping.size
        return mapping
