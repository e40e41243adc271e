cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.exports cimport Exports
from raylite._core.cluster.lineage cimport Lineages
from raylite._core.cluster.pulls cimport PullManager
from raylite._core.cluster.references cimport References
from raylite._core.cluster.remote_tasks cimport RemoteTasks
from raylite._core.cluster.routing cimport Router
from raylite._core.cluster.supervision cimport Supervision
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.scheduler cimport Scheduler


@cython.final
cdef class Cluster(Neighbours):
    cdef readonly MessageBus bus
    cdef readonly Scheduler scheduler
    cdef References references
    cdef readonly Lineages lineages
    cdef readonly PullManager pull_manager
    cdef Exports exports
    cdef RemoteTasks remote_tasks
    cdef Router router
    cdef readonly Supervision supervision

    cpdef bint settle(self, double now) except -1
