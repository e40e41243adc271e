"""All that the scheduler can do to the world. It has no other I/O, and reads no clock.

The daemon implements this with processes and rings, and the tests with a simulation. No method
may call back into the scheduler: what follows from an effect arrives as a later event.
"""

from libc.stdint cimport uint32_t

from raylite._core.scheduler.records cimport Definition, Process, Record, Task, Worker


cdef class Effects:
    cpdef int start_worker(self, Worker worker) except -1:
        """Tasks may be sent at once. A failure to start is reported as the worker's death."""
        raise NotImplementedError

    cpdef int stop_worker(self, Worker worker, bint at_once) except -1:
        raise NotImplementedError

    cpdef int send_task(self, Worker worker, Task task) except -1:
        raise NotImplementedError

    cpdef uint32_t revoke(self, Worker worker, uint32_t next_ticket) except? 0:
        """Voids the tickets that the worker has not claimed, and returns the first of them."""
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

    cpdef bint has_room_for(self, Task task) except -1:
        """Whether the store can hold the task's arguments beside what is pinned already."""
        raise NotImplementedError

    cpdef int report_unread(self, tuple label, bytes error) except -1:
        """A task with this label has failed, and nothing can read its error any more."""
        raise NotImplementedError
