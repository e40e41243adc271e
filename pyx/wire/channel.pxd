cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.wire.buffer cimport Buffer
from raylite._core.wire.layout cimport rl_board, rl_channel, rl_frame, rl_ring
from raylite._core.wire.mapping cimport Mapping


@cython.final
cdef class Channel:
    cdef Mapping mapping
    cdef rl_channel* shared

    cdef rl_ring* outbound
    cdef char* outbound_bytes
    cdef uint32_t write_at  # the write position; ahead of the shared tail until publish()
    cdef uint32_t write_limit  # how far write_at may go, as of the last load of the reader's head
    cdef Buffer backlog  # frames that did not fit in the ring; unsent from backlog_at on
    cdef size_t backlog_at

    cdef rl_ring* inbound
    cdef char* inbound_bytes
    cdef uint32_t read_at  # the read position; ahead of the shared head until finish_reading()
    cdef uint32_t read_limit  # how far read_at may go: the writer's tail, as last loaded
    cdef Buffer partial  # a copy of a frame that wraps around the ring, or arrives in pieces

    cdef char* begin(self, int kind, int flags, uint64_t size) except NULL
    cpdef bint publish(self) noexcept
    cdef const rl_frame* next_frame(self) except? NULL
    cpdef bint finish_reading(self) noexcept
    cpdef bint claim(self, uint32_t ticket) noexcept
    cpdef uint32_t revoke(self, uint32_t next_ticket) noexcept
    cdef void _drain_backlog(self) noexcept


@cython.final
cdef class Board:
    cdef Mapping mapping
    cdef rl_board* shared
    cdef int doorbell_fd  # borrowed; the eventfd that wakes the daemon
    # The last rl_board.sleep_number that this process announced, or rang the doorbell for.
    cdef uint32_t last_sleep_number

    cdef void flag(self, uint32_t slot, bint can_wait) noexcept nogil
    cdef bint any_flag(self, uint32_t word_count) noexcept nogil
    cdef bint announce_sleep(self, uint32_t word_count, bint is_doze) noexcept
    cdef void announce_waking(self) noexcept
