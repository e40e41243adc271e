cimport cython
from libc.stdint cimport int64_t, uint64_t

from raylite._core.scheduler.objects cimport ObjectTable
from raylite._core.scheduler.records cimport Process, Record, Stream, Task


@cython.final
cdef class Streams:
    cdef ObjectTable objects
    cdef dict throttled  # ordered set of the tasks that wait for their readers to catch up

    cdef int open(self, Task task, Process caller) except -1
    cpdef Record item(self, Task task, uint64_t index)
    cdef int rebuild(self, Task task, Stream original, Record wanted) except -1
    cdef int close(self, Task task) except -1
    cdef int set_tail(self, Task task, Record record) except -1
    cpdef int await_reader(self, Task task, uint64_t count, Record permit) except -1
    cpdef int has_read(self, Task task, uint64_t count) except -1
    cdef int permit(self, Task task, int64_t count) except -1
    cdef int process_gone(self) except -1
    cdef Record _record(self, Task task, uint64_t index)
