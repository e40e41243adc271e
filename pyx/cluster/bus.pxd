cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Member
from raylite._core.wire.layout cimport rl_id


@cython.final
cdef class MessageBus:
    cdef object agent  # raylite._daemon.member.agent.Agent: this node's dealings with the head
    cdef object network  # has send(key, messages)
    cdef readonly Member me
    cdef readonly dict members  # by key, the dead ones too
    cdef readonly dict handlers  # by the first item of a message
    cdef list listed  # members with something in their outbox
    cdef uint64_t reference_count
    cdef dict confirming  # as a set: members with holds to confirm
    cdef object barrier  # (hold_count then, member or None, message or callback), in order

    cpdef Member member(self, uint32_t key)
    cdef Member owner_of(self, const rl_id* id)
    cpdef int send(self, Member member, tuple message) except -1
    cdef int send_add_reference(self, Member owner, bytes object_id) except -1
    cpdef int send_after_barrier(self, Member member, tuple message) except -1
    cdef int fence(self, Member member) except -1
    cpdef bint flush(self) except -1
    cdef int _open_barrier(self) except -1
