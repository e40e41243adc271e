cimport cython
from libc.stdint cimport uint64_t

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.records cimport Record, Task
from raylite._core.scheduler.scheduler cimport Scheduler


@cython.final
cdef class Lineages:
    cdef MessageBus bus
    cdef Scheduler scheduler
    cdef object kept  # an OrderedDict used as a set: every Lineage not yet dropped, oldest first
    # By record: [how many references lineages have to it, its size]. The size counts once in
    # used_bytes, however many lineages share the record.
    cdef dict held_counts
    cdef readonly uint64_t used_bytes
    cdef uint64_t limit_bytes

    cdef int remember(self, Task task, list results) except -1
    cdef object _make(self, Task task)
    cdef int forget(self, Record record) except -1
    cdef int rebuild(self, Record record) except -1
