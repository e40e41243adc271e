cimport cython
from libc.stdint cimport uint32_t

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.exports cimport Exports
from raylite._core.scheduler.records cimport Member, Queue, Route, SchedulingClass, Task
from raylite._core.scheduler.scheduler cimport Scheduler


@cython.final
cdef class Router:
    cdef MessageBus bus
    cdef Scheduler scheduler
    cdef Exports exports
    cdef object feasible_nodes  # raylite._daemon.member.agent.Agent.find_feasible_nodes
    # The `elsewhere` list of a scheduling class, if this pass has found all of those nodes full.
    cdef list without_room
    cdef list overtakers  # the queues that _overtake() has given slots, and that have tasks away

    cdef int find_feasible_nodes(self, SchedulingClass scheduling_class) except -1
    cdef uint32_t preferred_node(self, Task task) except? 0
    cdef int export(self, Queue queue, bint only_to_preferred) except -1
    cdef int tick(self) except -1
    cdef int _overtake(self, Queue queue) except -1
    cdef Route _route(self, Queue queue, Member member)
    cdef bint _fill_room(self, Queue queue, Member member, list sites) except -1
    cdef int _top_up(self, Route route, size_t window) except -1
    cdef int _keep_here(self, Queue queue, Py_ssize_t count) except -1
    cdef Py_ssize_t _room_here(self, Queue queue) except -1
    cdef int _recall_if_useful(self, Queue queue) except -1
