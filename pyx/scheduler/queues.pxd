cimport cython
from libc.stdint cimport int32_t, uint32_t, uint64_t

from raylite._core.scheduler.records cimport Queue, Task


@cython.final
cdef class Lane:
    cdef list hidden  # a heap of (rank, number, Queue)
    cdef list shown  # the lane's waiting queues that the present pass visits
    cdef Py_ssize_t probe_at  # the place in `hidden` where the next probe goes on


@cython.final
cdef class Queues:
    cdef list active  # in order, as of the last sort()
    cdef dict lanes  # by lane_key(): the lanes that have hidden queues
    cdef bint has_several_jobs  # tasks of several jobs wait, as of the last sort()
    cdef public Py_ssize_t crowd_size  # with more active queues than this, some are hidden
    cdef uint64_t hidden_count  # all entries so far, and so the number of the next
    cdef uint64_t tick_count

    cdef int add(self, Task task, uint32_t preferred, bint is_returning) except -1
    cdef int sort(self) except -1
    cdef bint has_unvisited(self) except -1
    cdef list probe(self)
    cdef int show(self, Queue queue) except -1
    cdef int tick(self) except -1
    cdef int _hide_surplus(self) except -1
    cdef int _hide(self, Queue queue, tuple key) except -1


cdef int compare(Queue a, Queue b) noexcept


cdef inline object queue_key(uint32_t preferred, uint32_t depth, int32_t priority, bint consumes):
    cdef object key = <uint64_t>preferred << 32 | depth << 1 | consumes
    return (key, priority) if priority else key


cdef inline bint is_starved(Queue queue) noexcept:
    return queue.is_starved and queue.moves == queue.moves_at_tick
