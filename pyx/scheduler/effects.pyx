"""Every action that the scheduler can take on this node. The scheduler does no I/O itself.

The daemon implements Effects with processes and rings, and the tests with a simulation. No method
may call back into the scheduler: what follows from an effect arrives as a later event.
"""

from libc.stdint cimport uint32_t

from raylite._core.scheduler.records cimport Definition, Process, Record, Task, Worker


cdef class Effects:
    cpdef int start_worker(self, Worker worker) except -1:
        """Starts a worker, which can be sent tasks at once. A failure is reported as its death."""
        raise NotImplementedError

    cpdef int stop_worker(self, Worker worker, bint at_once) except -1:
        raise NotImplementedError

    cpdef int send_task(self, Worker worker, Task task) except -1:
        raise NotImplementedError

    cpdef uint32_t revoke(self, Worker worker, uint32_t next_ticket) except? 0:
        """Voids the tickets that the worker has not claimed, and returns the first voided one."""
        raise NotImplementedError

    cpdef int interrupt(self, Worker worker, Task task) except -1:
        raise NotImplementedError

    cpdef int deliver(self, Process process, Record record) except -1:
        raise NotImplementedError

    cpdef int forget(self, Worker worker, Definition definition) except -1:
        raise NotImplementedError

    cpdef int discard(self, object blob) except -1:
        raise NotImplementedError

    cpdef int unpin(self, list blobs) except -1:
        raise NotImplementedError

    cpdef int write_pack(self, bytearray contents, object done) except -1:
        """Stores a pack, and calls `done(blob, None)` or `done(None, error)`, perhaps at once."""
        raise NotImplementedError

    cpdef bytes read_pack_now(self, object blob, size_t offset, size_t size):
        """Part of a pack, or None if the pack is not in memory."""
        raise NotImplementedError

    cpdef int read_pack(
        self, object blob, size_t offset, size_t size, Record record, object done
    ) except -1:
        """Calls `done(data, None)`, or `done(None, error)` with an error that names `record`."""
        raise NotImplementedError

    cpdef bint has_room_for(self, Task task) except -1:
        """Whether the task's arguments fit in the store beside what is pinned already."""
        raise NotImplementedError

    cpdef int report_unread(self, tuple label, bytes error) except -1:
        """Reports the error of a failed task with this label, which nobody may ever read."""
        raise NotImplementedError
