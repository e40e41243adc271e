"""Races the real Channel and Board on three threads, for ThreadSanitizer. See ci/sanitizers/run.

That tool sees only one process, and one address for each word, so both ends use one mapping. The
threads never take the GIL, which would order all that they do. Each touches only its own objects.
"""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from raylite._core.wire.channel cimport Board, Channel
from raylite._core.wire.layout cimport RL_RING_BYTES, rl_event_clear, rl_fence, rl_frame, rl_swap

import os
import tempfile
from threading import Thread

from raylite._core.wire.channel import BOARD_BYTES, CHANNEL_BYTES


cdef extern from *:
    """
    #include <poll.h>
    #include <sched.h>
    /* Cython's own call would ask for the thread's exception, which needs the GIL. */
    #define next_frame(channel) (channel)->__pyx_vtab->next_frame(channel)
    static int is_rung(int fd) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 60000) > 0; }
    """
    const rl_frame* next_frame(Channel channel)
    bint is_rung(int fd)
    int sched_yield()

ctypedef const char* (*Part)(void*, void*, void*, uint64_t) noexcept nogil

cdef enum:
    FRAME_COUNT = 30000
    IN_FLIGHT = 200


cdef uint32_t size_of(uint64_t number) noexcept:
    """Most are small. Some wrap, and some are larger than the ring."""
    cdef uint64_t mixed = number * 0x9E3779B97F4A7C15ULL >> 32
    return 16 + 8 * (mixed // 256 % (RL_RING_BYTES // 4 if mixed % 256 == 0 else 32))


cdef const char* client(Channel channel, void* _, Board board, uint64_t slot) noexcept:
    cdef uint64_t sent = 0, received = 0, index
    cdef uint64_t* words
    cdef const rl_frame* frame
    cdef bint has_news, has_backlog = False
    while received < FRAME_COUNT:
        has_news = sent < FRAME_COUNT and sent - received < IN_FLIGHT
        if has_news:
            words = <uint64_t*>channel.begin(1, 0, size_of(sent))
            for index in range(1, size_of(sent) // 8):
                words[index] = sent + index
            sent += 1
        else:
            sched_yield()
        if has_news or has_backlog:
            has_backlog = channel.publish()
            board.flag(slot, False)
        frame = next_frame(channel)
        while frame != NULL:
            if frame.size != size_of(received):
                return "a frame came back with another size"
            for index in range(1, frame.size // 8):
                if (<const uint64_t*>frame)[index] != received + index:
                    return "a frame came back changed"
            received += 1
            frame = next_frame(channel)
        if channel.finish_reading():
            board.flag(slot, False)
    return NULL


cdef uint64_t echo(Channel channel, bint* has_backlog) noexcept:
    cdef const rl_frame* frame = next_frame(channel)
    cdef uint64_t count = 0
    while frame != NULL:
        memcpy(channel.begin(frame.kind, 0, frame.size), frame, frame.size)
        count += 1
        frame = next_frame(channel)
    channel.finish_reading()
    has_backlog[0] = channel.publish()
    return count


cdef const char* daemon(Channel first, Channel second, Board board, uint64_t _) noexcept:
    cdef uint64_t count = 0
    cdef bint[2] backlogs = [False, False]
    cdef uint32_t bits
    while count < 2 * FRAME_COUNT or backlogs[0] or backlogs[1]:
        if board.announce_sleep(1, False):
            if not is_rung(board.doorbell_fd):
                return "the daemon was not woken"
            rl_event_clear(board.doorbell_fd)
        board.announce_waking()
        bits = rl_swap(&board.shared.flags[0], 0)
        rl_fence()
        if bits & 1:
            count += echo(first, &backlogs[0])
        if bits & 2:
            count += echo(second, &backlogs[1])
    return NULL


def play(bint is_daemon, first, second, board, uint64_t slot):
    cdef Part part = <Part>(<void*>daemon if is_daemon else <void*>client)
    cdef const char* problem
    with nogil:
        problem = part(<void*>first, <void*>second, <void*>board, slot)
    if problem != NULL:
        print(f"Failed: {problem.decode()}.", flush=True)
        os._exit(1)


cdef int shared_file(size_t size) except -1:
    # Not a memfd: some Pythons lack the call, and only raylite._core.wire is built for this check.
    fd, path = tempfile.mkstemp()
    os.unlink(path)
    os.ftruncate(fd, size)
    return fd


def main():
    cdef int board_fd = shared_file(BOARD_BYTES), doorbell_fd = os.eventfd(0, os.EFD_NONBLOCK)
    cdef Board board = Board(board_fd, doorbell_fd), their_board
    cdef Channel ours, theirs
    channels, parts = [], []
    for slot in range(2):
        fd = shared_file(CHANNEL_BYTES)
        ours, theirs = Channel(fd, True), Channel(fd, False)
        theirs.shared = ours.shared
        theirs.outbound, theirs.outbound_bytes = ours.inbound, ours.inbound_bytes
        theirs.inbound, theirs.inbound_bytes = ours.outbound, ours.outbound_bytes
        their_board = Board(board_fd, doorbell_fd)
        their_board.shared = board.shared
        channels.append(ours)
        parts.append((False, theirs, None, their_board, slot))
    threads = [Thread(target=play, args=each) for each in [(True, *channels, board, 0), *parts]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(f"Two clients each had {<int>FRAME_COUNT} frames echoed.")
