cimport cython

from raylite._core.cluster.references cimport References
from raylite._core.cluster.lineage cimport Lineages
from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.records cimport Member, Record, Task
from raylite._core.scheduler.scheduler cimport Scheduler


@cython.final
cdef class PullManager:
    cdef MessageBus bus
    cdef Scheduler scheduler
    cdef References references
    cdef Lineages lineages
    cdef public object transfers  # moves the bytes: raylite._daemon.store.transfers.Transfers
    cdef readonly dict pulls  # by record: what to call when its value is here
    cdef dict needers  # by record in `pulls`: the tasks that wait for it, or None in a rebuild
    cdef dict copying  # as a set: the records whose bytes are on their way here
    cdef readonly dict demands  # at a home, by record: each reader's source, or None if it waits
    cdef dict changed  # as a set: the records whose demands need another look

    cdef int pull(self, Record record, object callback) except -1
    cdef bint localize(self, Task task) except -1
    cdef int filled(self, Record record) except -1
    cdef int add_location(self, Record record, Member member) except -1
    cdef int serve_demands(self) except -1
    cdef int owner_changed(self, Record record) except -1
    cdef int member_died(self, Member member) except -1
