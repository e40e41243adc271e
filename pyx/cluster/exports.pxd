cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.cluster.lineage cimport Lineages
from raylite._core.cluster.pulls cimport PullManager
from raylite._core.cluster.references cimport References
from raylite._core.scheduler.records cimport (
    UNSENT_BYTES, Actor, Member, Record, Route, Task, TaskList,
)
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.wire.messages cimport Builder


@cython.final
cdef class Exports:
    cdef MessageBus bus
    cdef Scheduler scheduler
    cdef References references
    cdef PullManager pull_manager
    cdef Lineages lineages
    cdef Builder task_spec, run_task, call_actor

    cdef int send(self, Task task, Route route) except -1
    cdef int send_calls(self, Actor actor) except -1
    cdef int recall(self, Route route) except -1
    cdef int member_died(self, Member member) except -1
    cdef tuple _hand_out(self, Task task, Member executor)
    cdef Task _task_at(self, Member executor, bytes task_id)
    cdef int _leave_lease(self, Task task) except -1
    cdef int _accept(self, Member executor, Record record, tuple value) except -1


cdef inline bint has_room(TaskList away, size_t running_count, size_t ahead_count) noexcept:
    """Whether one more task may join those that are away, of which `running_count` can run."""
    return away.count < running_count or (
        away.count < running_count + ahead_count and away.weight < UNSENT_BYTES // 2
    )


cdef inline size_t load(Route route) noexcept:
    """How many of the route's tasks take up a place in its lease."""
    return route.sent.count - route.delayed_count
