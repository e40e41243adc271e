from libc.stdint cimport uint32_t

from raylite._core.scheduler.records cimport Definition, Process, Record, Task, Worker


cdef class Effects:
    cpdef int start_worker(self, Worker worker) except -1
    cpdef int stop_worker(self, Worker worker, bint at_once) except -1
    cpdef int send_task(self, Worker worker, Task task) except -1
    cpdef uint32_t revoke(self, Worker worker, uint32_t next_ticket) except? 0
    cpdef int interrupt(self, Worker worker, Task task) except -1
    cpdef int deliver(self, Process process, Record record) except -1
    cpdef int forget(self, Worker worker, Definition definition) except -1
    cpdef int discard(self, object blob) except -1
    cpdef int unpin(self, list blobs) except -1
    cpdef int write_pack(self, bytearray contents, object done) except -1
    cpdef bytes read_pack_now(self, object blob, size_t offset, size_t size)
    cpdef int read_pack(
        self, object blob, size_t offset, size_t size, Record record, object done
    ) except -1
    cpdef bint has_room_for(self, Task task) except -1
    cpdef int report_unread(self, tuple label, bytes error) except -1
