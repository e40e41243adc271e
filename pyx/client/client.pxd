cimport cython
from libc.stdint cimport uint64_t

from raylite._core.client.connection cimport Connection, Waiter
from raylite._core.client.refs cimport ObjectRef, Pin, RefTable
from raylite._core.serialization.decoder cimport Decoder
from raylite._core.serialization.encoder cimport Encoder
from raylite._core.store.windows cimport Windows
from raylite._core.wire.ids cimport Identified
from raylite._core.wire.layout cimport rl_frame, rl_id, rl_value


@cython.no_gc
cdef class Running(Identified):
    # What the API needs to know about the task that is calling it.
    cdef bint lends_cpu  # the task's CPUs are lent out while it waits for an object
    cdef int wait_count  # how many of the task's waits are under way; it resumes at 0
    cdef readonly unsigned long thread  # the id of the thread that runs the task
    cdef public object asyncio_task  # of an async actor's call, while that runs


@cython.final
@cython.no_gc
cdef class Reply(Waiter):
    cdef uint64_t number
    cdef rl_id id  # the object that the request is about, or the nil id
    cdef bint has_arrived
    cdef rl_value value
    cdef bytes data
    cdef Pin pin
    cdef readonly ObjectRef ref  # None unless take_notices() is to return the reply on arrival


cdef class Client(Connection):
    cdef readonly RefTable refs
    cdef readonly Windows windows
    cdef dict replies  # by request number: each Reply that has yet to arrive
    cdef uint64_t last_request
    cdef uint64_t arrival_count  # how often a watched object has become ready, or local
    cdef uint64_t error_count  # how many of those objects are errors
    cdef Running running  # the current task, in a worker that runs one task at a time
    # If tasks can run at once, as in local mode, a context variable for the current one; else None.
    cdef public object running_here
    cdef list inbox  # EXECUTE and ORDER frames; those before inbox_at have been taken
    cdef Py_ssize_t inbox_at
    cdef list notices  # for the service thread: NOTICE payloads, local refs, and replies

    cpdef Running current_task(self)
    cdef int check_own(self, ObjectRef ref) except -1
    cdef bint watch(self, ObjectRef ref) except -1
    cdef int pull(self, ObjectRef ref) except -1
    cdef int await_room(self, bint may_fail=*) except -1
    cdef int tell_blocked(self, Running task, const rl_id* awaited, int flags) except -1
    cdef int tell_resumed(self, Running task) except -1
    cdef Reply ask(self, int kind, const rl_id* id, uint64_t size, bytes payload)
    cdef bint await_reply(self, Reply reply, uint64_t deadline_ns) except -1
    cdef Decoder open_pin(self, Pin pin)
    cdef object open_error(self, bytes data)
    cdef uint64_t store(self, Encoder encoder) except? 0
    cdef ObjectRef put_encoded(self, Encoder encoder)
    cdef int abandon_allocation(self, uint64_t number) except -1
    cdef int _receive_task(self, const rl_frame* frame) except -1
    cdef int _receive_object(self, const rl_frame* frame) except -1
    cdef int _receive_reply(self, const rl_frame* frame) except -1
    cdef int _notify(self, object notice) except -1
