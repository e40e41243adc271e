cimport cython
from libc.stdint cimport uint64_t

from raylite._core.cluster.holds cimport Holds
from raylite._core.cluster.post cimport Post
from raylite._core.scheduler.records cimport Member, Record, Task
from raylite._core.scheduler.scheduler cimport Scheduler


@cython.final
cdef class Guests:
    cdef Post post
    cdef Scheduler scheduler
    cdef Holds holds
    cdef bint has_traffic  # since the last view: a home may have wrong ideas of what is free

    cdef int report(self, Task guest) except -1
    cdef int report_item(self, Task guest, uint64_t index, Record record) except -1
    cdef int bounce(self, Task guest) except -1
    cdef int member_died(self, Member member) except -1
    cdef Task _guest_of(self, Member home, bytes binary)
