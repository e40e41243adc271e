cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Member
from raylite._core.wire.layout cimport rl_id
from raylite._core.wire.messages cimport Dispatcher, Message


@cython.final
cdef class MessageBus:
    cdef object agent  # raylite._daemon.member.agent.Agent: this node's dealings with the head
    cdef object messages  # the module raylite._protocol.messages, which lies above the core
    cdef public object transport  # sends (key, batch) to another node; None in a local session
    cdef readonly Member me
    cdef readonly dict members  # by key, the dead ones too
    cdef readonly Dispatcher dispatcher
    cdef list listed  # members with something in their outbox
    cdef uint64_t reference_count
    cdef dict confirming  # as a set: members with holds to confirm
    cdef object barrier  # (hold_count then, member or None, message or callback), in order

    cpdef Member member(self, uint32_t key)
    cdef Member owner_of(self, const rl_id* id)
    cpdef int send(self, Member member, Message message) except -1
    cdef int send_add_reference(self, Member owner, bytes object_id) except -1
    cpdef int send_after_barrier(self, Member member, Message message) except -1
    cdef int fence(self, Member member) except -1
    cpdef bint flush(self) except -1
    cdef int _open_barrier(self) except -1
