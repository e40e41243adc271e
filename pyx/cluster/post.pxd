cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.records cimport Member
from raylite._core.wire.layout cimport rl_id


@cython.final
cdef class Post:
    cdef object agent  # raylite._cluster.agent.Agent: this node's dealings with the head
    cdef object network  # has send(key, messages)
    cdef readonly Member me
    cdef readonly dict members  # by key, the dead ones too
    cdef readonly dict handlers  # by the first item of a message
    cdef list listed  # members with something in their outbox
    cdef uint64_t hold_count
    cdef dict confirming  # as a set: members with holds to confirm
    cdef object gate  # (hold_count then, member or None, message or callback), in order

    cpdef Member member(self, uint32_t key)
    cdef Member home_of(self, const rl_id* id)
    cpdef int send(self, Member member, tuple message) except -1
    cdef int send_hold(self, Member home, bytes binary) except -1
    cpdef int send_after_holds(self, Member member, tuple message) except -1
    cdef int fence(self, Member member) except -1
    cpdef bint flush(self) except -1
    cdef int _open_gate(self) except -1
