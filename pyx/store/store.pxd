cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.store.allocator cimport Allocator, Block


@cython.final
@cython.no_gc
cdef class Blob:
    cdef readonly uint64_t size
    cdef readonly Block block  # the blob's copy in the arena, or None
    cdef readonly uint64_t file  # the number of the file with the blob's copy on disk, or 0
    cdef readonly uint32_t pins
    cdef object checksum  # of the file; None if the file could not be read when the blob was sealed
    cdef bint is_mapped  # readers may map the file directly, with no restore into the arena
    cdef bint is_busy  # a disk job is spilling the blob, or computing its checksum
    cdef bint is_discarded
    cdef list restore_callbacks  # None unless the blob is being restored


@cython.final
cdef class Store:
    cdef Allocator allocator
    cdef object disk  # runs disk jobs on other threads: see raylite._daemon.store.disk
    cdef object evictable  # unpinned blobs in the arena, least recently used first
    cdef object demands  # the Demands that wait for room, oldest first
    cdef uint64_t last_file
    cdef uint64_t spilling_bytes
    cdef uint64_t trimming_bytes
    cdef bint spill_failed
    cdef bint is_advancing
    cdef readonly uint64_t capacity_bytes
    cdef readonly uint64_t pinned_bytes
    cdef readonly uint64_t disk_bytes
    cdef readonly uint64_t blob_count
    cdef readonly uint64_t allocation_count

    cpdef Blob allocate_now(self, uint64_t size)
    cpdef int seal(self, Blob blob) except -1
    cpdef int pin(self, Blob blob) except -1
    cpdef int unpin(self, Blob blob) except -1
    cpdef int discard(self, Blob blob) except -1
    cdef int touch(self, Blob blob) except -1
    cdef Blob _new_blob(self, uint64_t size)
    cdef int _settle(self, Blob blob) except -1
    cdef int _advance(self) except -1
    cdef bint _make_room(self, uint64_t size) except -1


cdef inline bint is_readable(Blob blob) noexcept:
    return blob.block is not None or blob.is_mapped
