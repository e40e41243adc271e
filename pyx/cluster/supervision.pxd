cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.records cimport Actor, Member, Task
from raylite._core.scheduler.scheduler cimport Scheduler


@cython.final
cdef class Supervision:
    cdef MessageBus bus
    cdef Scheduler scheduler
    # This node has called an actor that it does not supervise, or has created a detached actor.
    cdef readonly bint has_used_others

    cdef int locate(self, Actor actor) except -1
    cdef int actor_changed(self, Actor actor, bint at_once) except -1
    cdef int hand_over(self, Task constructor) except -1
    cdef int member_died(self, Member member) except -1
