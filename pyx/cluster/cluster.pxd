cimport cython

from raylite._core.cluster.copies cimport Copies
from raylite._core.cluster.exports cimport Exports
from raylite._core.cluster.guests cimport Guests
from raylite._core.cluster.holds cimport Holds
from raylite._core.cluster.lineage cimport Lineages
from raylite._core.cluster.post cimport Post
from raylite._core.cluster.routing cimport Router
from raylite._core.cluster.supervision cimport Supervision
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.scheduler cimport Scheduler


@cython.final
cdef class Cluster(Neighbours):
    cdef readonly Post post
    cdef readonly Scheduler scheduler
    cdef Holds holds
    cdef readonly Lineages lineages
    cdef readonly Copies copies
    cdef Exports exports
    cdef Guests guests
    cdef Router router
    cdef readonly Supervision supervision

    cpdef bint settle(self, double now) except -1
