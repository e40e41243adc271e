cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.wire.channel cimport Board, Channel
from raylite._core.wire.layout cimport rl_frame, rl_id, rl_spinner


@cython.no_gc
cdef class Waiter:
    cdef uint32_t bell  # the futex on which the waiting thread sleeps while it is a follower

    cdef bint is_ready(self) noexcept
    cdef int has_idled_long(self) except -1


cdef class Connection:
    cdef Channel channel
    cdef readonly Board board
    cdef uint32_t slot  # this client's bit on the board
    cdef int socket_fd  # borrowed; the other end closes when the daemon dies
    cdef int service_fd  # borrowed; wakes the service thread
    cdef rl_spinner spinner
    cdef bint was_idle_long  # the last idle wait outlasted SHORT_IDLE_NS, so the next does not spin
    cdef bint has_leader  # a thread is spinning or sleeping on the ring
    cdef list followers  # the Waiters of the other waiting threads
    cdef readonly object runtime  # the Python side: see raylite._client.runtime.Runtime
    cdef readonly bint closed
    cdef readonly object make_error  # once closed, makes each call's error; None after a fork

    cdef int check_open(self) except -1
    cdef int commit(self, bint can_wait=*) except -1
    cdef void commit_without_waiting(self) noexcept
    cdef int send_id(self, int kind, const rl_id* id) except -1
    cdef int pump(self) except -1
    cdef int receive(self, const rl_frame* frame) except -1
    cdef bint wait(self, Waiter waiter, uint64_t deadline_ns, bint is_idle) except -1
    cdef int _lead(self, uint64_t timeout_ns, bint is_idle) except? -1
    cdef int _follow(self, Waiter waiter, uint64_t timeout_ns) except? -1
    cdef void _hand_over(self) noexcept
    cdef int _check_daemon(self) except -1


cdef uint64_t deadline_after(object timeout_s) except? 0
