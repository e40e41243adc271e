cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.lineage cimport Lineages
from raylite._core.cluster.references cimport References
from raylite._core.scheduler.records cimport Member, Record, Task
from raylite._core.scheduler.scheduler cimport Scheduler


@cython.final
cdef class PullManager:
    cdef MessageBus bus
    cdef Scheduler scheduler
    cdef References references
    cdef Lineages lineages
    cdef public object transfers  # moves the bytes: raylite._daemon.links.transfers.Transfers
    cdef readonly dict pulls  # by record: the callbacks to call when the record's value is here
    # By record in `pulls`: the tasks that wait for the value, or None once the owner node has said
    # that no copy exists yet.
    cdef dict needers
    cdef dict copying  # ordered set of the records whose bytes are on their way here
    # On the owner node, by record: a dict from each reading node to the node that it is copying
    # from, or to None while the reader waits for a source.
    cdef readonly dict demands
    cdef dict changed  # ordered set of the records that serve_demands() has to look at again

    cdef int pull(self, Record record, object callback) except -1
    cdef bint localize(self, Task task) except -1
    cdef int filled(self, Record record) except -1
    cdef int add_location(self, Record record, Member member) except -1
    cdef int serve_demands(self) except -1
    cdef int owner_changed(self, Record record) except -1
    cdef int member_died(self, Member member) except -1
