cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Actor, Definition, Task
from raylite._core.wire.layout cimport rl_id


ctypedef struct Attempt:
    rl_id task
    rl_id parent
    rl_id actor
    uint64_t submitted_ns
    uint64_t started_ns  # 0 if the attempt never ran
    uint64_t ended_ns
    void* label  # the Definition.label tuple; the ring owns a Python reference to it
    uint32_t worker
    int pid
    uint32_t number  # 0 for a task's first attempt
    unsigned char has_failed
    unsigned char was_cancelled


@cython.final
cdef class History:
    cdef Attempt* ring
    cdef readonly size_t capacity
    cdef size_t next_slot
    cdef readonly uint64_t count  # all attempts so far, and so the next attempt's position
    cdef uint64_t turn_ns  # when the scheduler's present turn began
    cdef readonly object failures  # by position, oldest first: (row, error)
    cdef readonly dict counts_by_name  # TaskCounts by (name, kind)
    cdef readonly object dead_actors
    cdef bytes last_error  # one death fails many calls alike, so the last abridgement is cached
    cdef bytes last_abridged

    cdef uint64_t now_ns(self) noexcept
    cdef int define(self, Definition definition) except -1
    cdef void finished(self, Task task) noexcept
    cdef int failed(self, Task task, bytes error) except -1
    cdef int actor_died(self, Actor actor) except -1
    cdef Attempt* _append(self, Task task) noexcept
