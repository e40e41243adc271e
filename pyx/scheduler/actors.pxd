cimport cython
from libc.stdint cimport int64_t

from raylite._core.scheduler.neighbours cimport Neighbours
from raylite._core.scheduler.placement cimport LocalScheduler
from raylite._core.scheduler.records cimport (
    Actor, ActorState, Definition, Member, Process, Record, Task, TaskList, Worker,
)
from raylite._core.scheduler.tasks cimport TaskManager


@cython.final
cdef class ActorTable:
    cdef Neighbours neighbours
    cdef TaskManager tasks
    cdef LocalScheduler local
    cdef readonly dict living  # ordered set of the actors that this node supervises or executes
    cdef dict known  # ordered set of all the actors that have a record here
    cdef list listed  # actors that may have calls to send

    cpdef Actor at(self, Record record)
    cpdef Actor declare(
        self, Process creator, Record record, Definition definition, tuple name, bytes interface
    )
    cdef int stop_expecting(self, Actor actor, bint has_come) except -1
    cdef int move(
        self, Actor actor, ActorState target, int64_t incarnation, Member executing_node
    ) except -1
    cdef int add_constructor(self, Actor actor, Task constructor) except -1
    cdef int constructed(self, Actor actor, bytes error, Member executing_node=*) except -1
    cdef int add_call(self, Task task) except -1
    cdef int unblock(self, Task task) except -1
    cdef int requeue(self, Task task) except -1
    cdef int withdraw(self, Task task, bytes error) except -1
    cdef int take_back(self, Actor actor) except -1
    cdef int send_calls(self) except -1
    cdef int list_for_sending(self, Actor actor) except -1
    cpdef int end(
        self, Actor actor, str reason, bint at_once, dict fields=*, str kind=*
    ) except -1
    cdef int end_with(self, Actor actor, bytes death, bint at_once, bint is_news) except -1
    cdef int worker_died(self, Worker worker, str report, bint lacked_memory) except -1
    cdef int lost(self, Actor actor, str cause, str report, str kind=*) except -1
    cdef int construct_again(self, Actor actor) except -1
    cdef int fail_or_retry(self, Actor actor, TaskList calls, str report) except -1
    cdef int stop_executing(self, Actor actor) except -1
    cdef TaskList _caller_queue(self, Actor actor, Task task)
    cdef int _advance(self, Actor actor, TaskList caller_queue) except -1
    cdef int _hold_back(self, Actor actor, Task task) except -1
    cdef int _fill_groups(self, Actor actor) except -1
    cdef inline bint _has_room(self, Actor actor) noexcept
    cdef int _fail_all(self, TaskList tasks, bytes error) except -1
    cdef int drop_constructor(self, Actor actor) except -1
