cimport cython
from libc.stdint cimport int64_t

from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.records cimport Queue, Worker
from raylite._core.scheduler.resources cimport Shape


@cython.final
cdef class Growth:
    cdef Effects effects
    cdef int64_t cpu_count
    cdef Py_ssize_t light_count  # how many light workers are running, and not blocked
    cdef Py_ssize_t light_limit  # up to here, light workers start at once
    cdef Py_ssize_t doubling_limit  # up to here, tasks that take no resources get credit
    cdef Py_ssize_t credit  # how many more light workers may start before the next tick

    cdef int64_t patience(self, Queue queue) except -1
    cdef Py_ssize_t _blocked_limit(self, Shape shape) noexcept
    cdef void count_running(self, Worker worker, int sign) noexcept
    cdef int count_blocked(self, Worker worker) except -1
    cdef void finished(self, Queue queue) noexcept
    cdef int tick(self, list queues, double last_tick_at) except -1
