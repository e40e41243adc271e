cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.scheduler.effects cimport Effects
from raylite._core.scheduler.objects cimport ObjectTable
from raylite._core.scheduler.records cimport Process, Record, Task
from raylite._core.store.store cimport Blob, Store
from raylite._core.wire.channel cimport Channel
from raylite._core.wire.ids cimport IdTable
from raylite._core.wire.layout cimport rl_id


@cython.final
cdef class Peer:
    cdef readonly Process process
    cdef readonly Channel channel
    cdef readonly uint32_t slot  # on the board
    cdef int service_fd  # borrowed
    cdef readonly bint is_open
    cdef bint is_listed  # for the next flush
    cdef bint is_urgent  # wake its service thread at that flush
    cdef readonly IdTable pins  # how often it pins each object
    cdef dict allocations  # by request number: a blob that it is writing, or None until granted
    cdef tuple constraint  # of the last task that it was sent
    cdef set definitions  # that it has been told of


@cython.final
cdef class Outbox(Effects):
    # These two need the scheduler, which needs the outbox, so the daemon sets them afterwards.
    cdef public object workers  # has start(worker) and stop(worker, at_once)
    cdef public object on_unread_error
    cdef Store store
    cdef ObjectTable objects
    cdef uint64_t inline_budget_bytes
    cdef list listed

    cdef char* begin(self, Peer peer, int kind, int flags, uint64_t size) except NULL
    cdef int list_for_flush(self, Peer peer) except -1
    cdef int flush(self) except -1
    cpdef int reply(self, Peer peer, uint64_t number, bytes data, bint is_error) except -1
    cdef int reply_with_place(
        self, Peer peer, uint64_t number, const rl_id* pinned, Blob blob
    ) except -1
    cdef bint is_over_budget(self, Record record) noexcept
    cdef int _send_plain(self, Peer peer, int kind, tuple message) except -1
    cdef char* _write_dependency(self, char* at, Task task, Record record) except NULL
