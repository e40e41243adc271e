cimport cython
from libc.stdint cimport int32_t, uint32_t, uint64_t

from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.records cimport Job, Member, Pool, Queue, SchedulingClass, Task, Worker
from raylite._core.scheduler.resources cimport Resources
from raylite._core.scheduler.tasks cimport TaskManager


@cython.final
cdef class LocalScheduler:
    cdef Effects effects
    cdef Neighbours neighbours
    cdef TaskManager tasks
    cdef readonly Resources resources
    cdef object scheduling_classes  # weak values, keyed by the needs that a class's tasks share
    cdef object pools  # weak values, keyed by (job, environment, thread count, GPUs)
    cdef readonly list queues  # the active queues: those with tasks, here or away, or with workers
    cdef readonly dict workers  # ordered set of all workers
    cdef list refused  # queues whose tasks can never run; Scheduler.settle fails those tasks
    cdef uint64_t version  # changes when nodes or bundles come and go
    cdef bint has_neighbours
    cdef dict blocked_counts  # by queue depth: how many workers of plain tasks are blocked
    cdef Py_ssize_t blocked_limit  # a depth with this many blocked workers is held back
    cdef Py_ssize_t idle_count
    cdef Py_ssize_t idle_limit  # how many idle workers are kept with no time limit
    cdef uint32_t last_number
    cdef bint needs_pass  # something has changed since the last pass of place()
    cdef double now

    cdef SchedulingClass scheduling_class(
        self, Job job, dict description, tuple constraint, Member owner_node
    )
    cpdef uint32_t next_number(self) noexcept
    cdef int enqueue(self, Task task, bint is_returning) except -1
    cdef int place(self) except -1
    cdef int finished(self, Worker worker, Task task) except -1
    cdef int take_back(self, Worker worker) except -1
    cdef int set_blocked(self, Worker worker, bint is_blocked) except -1
    cdef int dismiss(self, Worker worker, bint at_once) except -1
    cdef int dismiss_idle(self, Job job) except -1
    cdef bint note_failed_start(self, Queue queue) except -1
    cdef int remove(self, Worker worker) except -1
    cdef int end_lease_of(self, Worker worker) except -1
    cdef bint tick(self) except -1

    cdef Pool _pool(self, Job job, tuple environment, int thread_count, tuple gpus)
    cdef int _find_feasible_nodes(self, SchedulingClass scheduling_class) except -1
    cdef int _sort_queues(self) except -1
    cdef int _lease_while_possible(self, Queue queue) except -1
    cdef bint _should_start_more(self, Queue queue) except -1
    cdef bint _lease(self, Queue queue, Resources site) except -1
    cdef bint _would_fit_in_time(self, Queue queue) except -1
    cdef bint _steal(self, Queue queue) except -1
    cdef Queue _starved_queue(self, Py_ssize_t position)
    cdef int _send_ahead(self, Queue queue) except -1
    cdef int _end_lease(self, Worker worker) except -1
    cdef int _idle_if_done(self, Worker worker) except -1


cdef inline object queue_key(uint32_t preferred, uint32_t depth, int32_t priority):
    cdef object key = <uint64_t>preferred << 32 | depth
    return (key, priority) if priority else key


cdef inline Resources site_with_room(SchedulingClass scheduling_class):
    for site in scheduling_class.sites:
        if (<Resources>site).fits(scheduling_class.shape):
            return site
    return None
