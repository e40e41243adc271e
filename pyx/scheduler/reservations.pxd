cimport cython
from libc.stdint cimport uint64_t

from raylite._core.scheduler.records cimport Queue, Reservation
from raylite._core.scheduler.resources cimport Resources


@cython.final
cdef class Reservations:
    cdef list queues  # Queues.active
    cdef Resources resources  # the node's own
    cdef dict leaving  # ordered set of the dismissed workers that still have their leases
    cdef list made  # the Reservations of the present pass
    cdef list savers  # for each of those, its Queue, or None for the placement group's
    cdef Reservation group  # its shape is None unless the head wants room for a placement group
    cdef bytes group_id
    cdef int group_ticks_left  # the head renews this, so that a dead head leaves nothing withheld
    cdef uint64_t group_sequence  # tasks up to this one are older than the placement group

    cdef int clear(self) except -1
    cdef Resources site_for(self, Queue queue)
    cdef bint save_for(self, Py_ssize_t position) except -1
    cdef bint yields_to_group(self, Queue queue) noexcept
    cdef int save_for_group(self) except -1
    cdef bint is_outranked(self, Queue queue, Resources site) except -1
    cdef int tick(self, double now) except -1
    cdef list _all_holders(self)
    cdef bint _save(self, Reservation reservation, Queue saver, list sites, list holders) except -1
