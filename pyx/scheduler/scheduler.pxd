cimport cython
from libc.stdint cimport uint64_t

from raylite._core.scheduler.actors cimport ActorTable
from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.objects cimport ObjectTable
from raylite._core.scheduler.placement cimport LocalScheduler
from raylite._core.scheduler.records cimport (
    Actor, Definition, Process, Record, SchedulingClass, Task, Worker,
)
from raylite._core.scheduler.tasks cimport TaskManager
from raylite._core.wire.layout cimport rl_id


@cython.final
cdef class Scheduler:
    cdef Effects effects
    cdef Neighbours neighbours
    cdef readonly ObjectTable objects
    cdef readonly TaskManager tasks
    cdef readonly LocalScheduler local
    cdef readonly ActorTable actors
    cdef readonly size_t method_count  # how many of the records are definitions of methods

    cdef Task submit(
        self, Process caller, const rl_id* id, Definition definition, Actor actor, Task parent,
        list dependencies, list nested, bytes arguments, int flags,
    )
    cdef int admit(self, Task task) except -1
    cpdef int yielded(self, Task task, uint64_t index, Record record) except -1
    cpdef int succeeded(self, Task task) except -1
    cpdef int failed(self, Task task, bytes error, list nested, bint is_retryable) except -1
    cpdef int blocked(self, Task task, Record awaited, bint is_certain, bint is_fetching) except -1
    cpdef int resumed(self, Task task) except -1
    cpdef int collect_garbage(self) except -1
    cpdef bint settle(self, double now) except -1
    cdef int _capture(self, Task task, SchedulingClass outer) except -1
    cdef int _start(self, Task task) except -1
    cdef int _left_worker(self, Worker worker, Task task) except -1
    cdef int _cancel(self, Task task, bint force, bint recursive, str reason) except -1
    cdef int _end_attachment(self, object attachment) except -1
