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
    cdef readonly uint32_t slot  # the index of the process's flag on the Board
    cdef int service_fd  # borrowed; the eventfd that wakes the process's service thread
    cdef readonly bint is_open
    cdef bint is_listed  # the peer is in Outbox.listed
    cdef bint is_urgent  # the next flush must wake the process's service thread
    cdef readonly IdTable pins  # by object id: how many pins the process has on that object
    # By request number: the blob that the process is writing, or None until the room is granted.
    cdef dict allocations
    cdef public size_t excess_count  # tasks that it has submitted while the node had too many
    cdef tuple constraint  # the scheduling constraint that the worker was last sent
    cdef set definitions  # the Definitions that the worker has been sent


@cython.final
cdef class Outbox(Effects):
    # These three need the scheduler, which needs the outbox, so the daemon sets them afterwards.
    cdef public object workers  # has the methods start(worker) and stop(worker, at_once)
    cdef public object on_unread_error
    cdef public object pack_files  # a raylite._daemon.store.pack_files.PackFiles
    cdef Store store
    cdef ObjectTable objects
    cdef int arena_fd  # borrowed
    cdef list listed  # the Peers that have frames for the next flush

    cdef char* begin(self, Peer peer, int kind, int flags, uint64_t size) except NULL
    cdef int list_for_flush(self, Peer peer) except -1
    cdef int flush(self) except -1
    cpdef int reply(self, Peer peer, uint64_t number, bytes data, bint is_error) except -1
    cdef int reply_with_place(
        self, Peer peer, uint64_t number, const rl_id* pinned, Blob blob
    ) except -1
    cdef int _send_plain(self, Peer peer, int kind, tuple message) except -1
    cdef list _inline_dependencies(self, Task task, uint64_t* size)
    cdef char* _write_dependency(self, char* at, Task task, Record record) except NULL
