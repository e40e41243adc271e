cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.node.outbox cimport Outbox, Peer
from raylite._core.node.storage cimport Storage
from raylite._core.scheduler.objects cimport ObjectTable
from raylite._core.scheduler.records cimport Actor, Definition, Task
from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.wire.cursor cimport Cursor
from raylite._core.wire.layout cimport rl_frame, rl_id
from raylite._core.wire.messages cimport Dispatcher


@cython.final
cdef class Intake:
    cdef Scheduler scheduler
    cdef ObjectTable objects
    cdef Storage storage
    cdef Outbox outbox
    cdef Dispatcher requests  # handles the requests that arrive in RL_REQUEST frames
    # A worker has finished a task and has more to run, so more results are likely to follow. Server
    # reads this to decide whether to doze, and resets it.
    cdef bint has_backlog
    cdef public uint64_t task_limit  # with more open tasks, those who submit many must ask for room

    cdef int handle(self, Peer peer, const rl_frame* frame) except -1

    cdef inline int _check_new(self, Peer peer, const rl_id* first, uint32_t count) except -1
    cdef inline void _check_room(self, Peer peer, Task task) noexcept
    cdef Task _task_on(self, Peer peer, const rl_id* id)
    cdef int _submit(self, Peer peer, Cursor* cursor) except -1
    cdef Actor _actor_for(self, Definition definition, const rl_id* id)
    cdef int _done(self, Peer peer, Cursor* cursor) except -1
    cdef int _yield(self, Peer peer, Cursor* cursor) except -1
    cdef int _request(self, Peer peer, Cursor* cursor) except -1
