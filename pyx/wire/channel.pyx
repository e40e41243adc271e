"""The two rings between a client and its daemon, and the board that flags rings for the daemon.

A ring is a byte pipe, so a frame of any size can cross it. Writing never blocks: what does not fit
waits in a backlog. Each end belongs to one process, and the GIL is that end's only lock, so no
Python code may run between begin() and the writing of the frame's last byte.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from raylite._core.wire.buffer cimport Buffer
from raylite._core.wire.layout cimport (
    RL_FRAME_LIMIT_BYTES, RL_LABEL_BYTES, RL_PROTOCOL_VERSION, RL_RING_BYTES, rl_board,
    rl_channel, rl_compare_and_swap, rl_event_ring, rl_fence, rl_frame, rl_load, rl_ring,
    rl_set_bits, rl_store, rl_swap,
)
from raylite._core.wire.mapping cimport Mapping

from raylite._core.wire.cursor import MalformedError

PROTOCOL_VERSION = RL_PROTOCOL_VERSION
CHANNEL_BYTES = sizeof(rl_channel)
BOARD_BYTES = sizeof(rl_board)


cdef inline uint32_t limit_for_writer(const rl_ring* ring) noexcept:
    """How far the writer may go. The mask keeps frames aligned even if `head` is corrupt."""
    return (rl_load(&ring.head) & ~<uint32_t>7) + RL_RING_BYTES


@cython.final
cdef class Channel:
    def __cinit__(self, int fd, bint is_daemon):
        self.mapping = Mapping(fd, 0, sizeof(rl_channel), True)
        self.shared = <rl_channel*>self.mapping.address
        self.outbound = &self.shared.down if is_daemon else &self.shared.up
        self.outbound_bytes = self.shared.down_bytes if is_daemon else self.shared.up_bytes
        self.inbound = &self.shared.up if is_daemon else &self.shared.down
        self.inbound_bytes = self.shared.up_bytes if is_daemon else self.shared.down_bytes
        self.write_limit = RL_RING_BYTES
        self.backlog = Buffer()
        self.partial = Buffer()

    cdef char* begin(self, int kind, int flags, uint64_t size) except NULL:
        """Room for a frame of `size` bytes, a multiple of 8, with its header filled in."""
        cdef uint32_t offset = self.write_at % RL_RING_BYTES
        cdef char* frame
        if size > RL_FRAME_LIMIT_BYTES:
            raise ValueError(
                f"A message of {size} bytes is over the limit of 2 GiB. "
                "Split the values or refs in it over several calls."
            )
        if size > <uint32_t>(self.write_limit - self.write_at):
            self.write_limit = limit_for_writer(self.outbound)
        if (
            self.backlog.size == 0
            and size <= <uint32_t>(self.write_limit - self.write_at)
            and offset + size <= RL_RING_BYTES
        ):
            frame = self.outbound_bytes + offset
            self.write_at += size
        else:
            frame = self.backlog.extend(size)
        (<rl_frame*>frame)[0] = rl_frame(size, kind, flags)
        return frame

    cpdef bint publish(self) noexcept:
        """Shows the reader as much as fits in the ring. Returns whether a backlog remains."""
        if self.backlog.size:
            self._drain_backlog()
        if self.backlog.size:
            # The reader may have made room before it saw writer_waiting, so drain once more.
            rl_store(&self.outbound.writer_waiting, 1)
            rl_fence()
            self._drain_backlog()
        rl_store(&self.outbound.tail, self.write_at)
        rl_fence()
        return self.backlog.size != 0

    cdef void _drain_backlog(self) noexcept:
        cdef uint32_t offset
        cdef size_t count
        self.write_limit = limit_for_writer(self.outbound)
        while self.backlog_at < self.backlog.size and self.write_at != self.write_limit:
            offset = self.write_at % RL_RING_BYTES
            count = min(
                self.backlog.size - self.backlog_at,
                <size_t><uint32_t>(self.write_limit - self.write_at),
                <size_t>(RL_RING_BYTES - offset),
            )
            memcpy(self.outbound_bytes + offset, self.backlog.data + self.backlog_at, count)
            self.backlog_at += count
            self.write_at += count
        if self.backlog_at > self.backlog.size // 2:
            self.backlog.drop_front(self.backlog_at)
            self.backlog_at = 0

    cdef const rl_frame* next_frame(self) except? NULL:
        """The next whole frame, or NULL. It is valid until next_frame() or finish_reading()."""
        cdef const rl_frame* frame = <const rl_frame*>self.partial.data
        cdef uint32_t offset, available, missing
        if self.partial.size and self.partial.size == frame.size:
            self.partial.drop_front(self.partial.size)
        while True:
            if self.read_at == self.read_limit:
                available = rl_load(&self.inbound.tail) - self.read_at
                if available == 0:
                    return NULL
                if available % 8 or available > RL_RING_BYTES:
                    raise MalformedError(f"Malformed ring: it claims to hold {available} bytes.")
                self.read_limit += available
            offset = self.read_at % RL_RING_BYTES
            available = min(<uint32_t>(self.read_limit - self.read_at), RL_RING_BYTES - offset)
            if self.partial.size:
                missing = (<const rl_frame*>self.partial.data).size - self.partial.size
            else:
                frame = <const rl_frame*>(self.inbound_bytes + offset)
                missing = frame.size
                if missing == 0 or missing % 8 or missing > RL_FRAME_LIMIT_BYTES:
                    raise MalformedError(f"Malformed frame: its size is {missing}.")
                if missing <= available:
                    self.read_at += missing
                    return frame
            self.partial.append(self.inbound_bytes + offset, min(missing, available))
            self.read_at += min(missing, available)
            if missing <= available:
                return <const rl_frame*>self.partial.data

    cpdef bint finish_reading(self) noexcept:
        """Frees the room of all frames read. Returns whether the writer was waiting for room."""
        if self.inbound.head == self.read_at:
            return False
        rl_store(&self.inbound.head, self.read_at)
        rl_fence()
        return rl_load(&self.inbound.writer_waiting) and rl_swap(&self.inbound.writer_waiting, 0)

    cpdef bint claim(self, uint32_t ticket) noexcept:
        """In a worker: takes the task with this ticket. False if the daemon has revoked it."""
        return rl_compare_and_swap(&self.shared.ticket, ticket, ticket + 1)

    cpdef uint32_t revoke(self, uint32_t next_ticket) noexcept:
        """In the daemon: voids the unclaimed tickets below `next_ticket`. Returns the lowest."""
        return rl_swap(&self.shared.ticket, next_ticket)

    def send(self, int kind, bytes body not None):
        """Queues a frame from Python. The body's length is a multiple of 8."""
        if len(body) % 8:
            raise ValueError(f"A frame's body is padded to 8 bytes, but got {len(body)}.")
        cdef char* frame = self.begin(kind, 0, sizeof(rl_frame) + len(body))
        memcpy(frame + sizeof(rl_frame), <const char*>body, len(body))

    def receive(self):
        """The kind and body of the next frame, or None."""
        cdef const rl_frame* frame = self.next_frame()
        if frame == NULL:
            return None
        return frame.kind, (<const char*>frame)[sizeof(rl_frame):frame.size]

    @property
    def label(self):
        cdef bytes text = self.shared.label[:RL_LABEL_BYTES]
        return text.partition(b"\0")[0].decode(errors="replace")

    @label.setter
    def label(self, str label not None):
        cdef bytes text = label.encode(errors="replace")[:RL_LABEL_BYTES - 1]
        memcpy(self.shared.label, <const char*>text, len(text) + 1)


@cython.final
cdef class Board:
    def __cinit__(self, int fd, int doorbell_fd):
        self.mapping = Mapping(fd, 0, sizeof(rl_board), True)
        self.shared = <rl_board*>self.mapping.address
        self.doorbell_fd = doorbell_fd

    @property
    def heartbeat(self):
        return rl_load(&self.shared.heartbeat)

    def beat(self):
        rl_store(&self.shared.heartbeat, self.shared.heartbeat + 1)

    cdef void flag(self, uint32_t slot, bint can_wait) noexcept nogil:
        """Asks the daemon to visit the client in `slot`, and wakes the daemon if it sleeps.

        The caller has just called publish(), which ends in the fence that this relies on. With
        `can_wait`, a dozing daemon is left asleep, since its timer wakes it within 1 ms.
        """
        cdef uint32_t* word = &self.shared.flags[slot // 32]
        cdef uint32_t bit = <uint32_t>1 << (slot % 32)
        cdef uint32_t sleep_number
        if not rl_load(word) & bit:
            rl_set_bits(word, bit)
            rl_fence()
        sleep_number = rl_load(&self.shared.sleep_number)
        if (
            sleep_number and sleep_number != self.last_sleep_number
            and not (can_wait and sleep_number & 1)
        ):
            self.last_sleep_number = sleep_number
            rl_event_ring(self.doorbell_fd)

    cdef bint any_flag(self, uint32_t word_count) noexcept nogil:
        cdef uint32_t index
        for index in range(word_count):
            if rl_load(&self.shared.flags[index]):
                return True
        return False

    cdef bint announce_sleep(self, uint32_t word_count, bint is_doze) noexcept:
        """Tells clients that the daemon is about to sleep. Returns whether it may do so.

        The result is False if a ring is flagged already. A client that flags a ring later sees the
        announcement.
        """
        self.last_sleep_number = (
            max(<uint32_t>((self.last_sleep_number | 1) + 1), <uint32_t>2) | is_doze
        )
        rl_store(&self.shared.sleep_number, self.last_sleep_number)
        rl_fence()
        return not self.any_flag(word_count)

    cdef void announce_waking(self) noexcept:
        if self.shared.sleep_number:
            rl_store(&self.shared.sleep_number, 0)
