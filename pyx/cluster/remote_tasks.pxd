cimport cython
from libc.stdint cimport uint64_t

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.references cimport References
from raylite._core.scheduler.records cimport Actor, Definition, Member, Record, Task
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.wire.messages cimport Builder


@cython.final
cdef class RemoteTasks:
    cdef MessageBus bus
    cdef Builder task_done
    cdef Scheduler scheduler
    cdef References references
    # Remote tasks have come or gone since this node's last view. Their owner nodes have adjusted
    # their copies of that view, so a new view is due even if it is the same.
    cdef bint has_traffic

    cdef int report(self, Task task) except -1
    cdef int report_item(self, Task task, uint64_t index, Record record) except -1
    cdef int return_to_owner(self, Task task) except -1
    cdef int member_died(self, Member member) except -1
    cdef Task _task_of(self, Member owner, bytes task_id)
    cdef Definition _definition(self, tuple spec)
    cdef Task _open(self, Member owner, tuple spec, Actor actor)
    cdef int _admit(self, Task task, tuple constraint) except -1
