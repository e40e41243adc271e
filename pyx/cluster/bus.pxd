cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Member
from raylite._core.wire.layout cimport rl_id
from raylite._core.wire.messages cimport Dispatcher, Message


@cython.final
cdef class MessageBus:
    cdef object agent  # raylite._daemon.member.agent.Agent: this node's dealings with the head
    cdef object messages  # the module raylite._protocol.messages, which lies above the core
    # transport(key, batch) sends a batch to another node. It is None in a local session.
    cdef public object transport
    cdef readonly Member me
    cdef readonly dict members  # Member by key, including this node and dead nodes
    cdef readonly Dispatcher dispatcher
    cdef list listed  # the Members whose outbox has messages for the next flush
    cdef uint64_t last_sequence  # the sequence number of the last AddReference that was sent
    cdef dict confirming  # ordered set of the Members that have an AddReference to confirm
    # The release barrier: a deque of (sequence number, Member, message) and (sequence number, None,
    # callback). An entry waits until every AddReference up to its number has been confirmed.
    cdef object barrier
    cdef int closed_count  # while this is above 0, no entry passes the barrier

    cpdef Member member(self, uint32_t key)
    cdef Member owner_of(self, const rl_id* id)
    cdef Member heir_of(self, Member member)
    cpdef int send(self, Member member, Message message) except -1
    cdef int send_add_reference(self, Member owner, bytes object_id) except -1
    cpdef int send_after_barrier(self, Member member, Message message) except -1
    cdef int fence(self, Member member) except -1
    cdef int renumber_barrier(self) except -1
    cpdef bint flush(self) except -1
    cdef int _open_barrier(self) except -1
