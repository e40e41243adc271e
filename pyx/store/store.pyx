"""Decides where the bytes of large objects live: in the shared arena, on disk, or both.

The last copy of a blob goes only when it is discarded, and a pinned blob never moves. When the
arena is full, the store drops copies that are on disk already, then spills, then serves the
object from a file mapped directly, and only then fails.

The store does no I/O itself. `disk` runs jobs elsewhere and calls back with `(result, error)`.
"""

cimport cython
from libc.stdint cimport uint64_t

from raylite._core.store.allocator cimport Allocator, Block

from collections import OrderedDict, deque
from functools import partial

cdef enum:
    TRIM_BYTES = 1 << 20
    # A full disk often has room again a moment later, so creating a file is tried this many times.
    ATTEMPTS = 5

cdef double RETRY_S = 0.25


@cython.final
@cython.no_gc
cdef class Blob:
    """The bytes of one stored object."""


@cython.final
cdef class Demand:
    """A need for room: for a new blob, or to restore `blob`."""

    cdef uint64_t size
    cdef Blob blob
    cdef object callback
    cdef int failures


@cython.final
cdef class Store:
    def __cinit__(self, uint64_t capacity_bytes, disk):
        self.allocator = Allocator(capacity_bytes)
        self.capacity_bytes = self.allocator.capacity_bytes
        self.disk = disk
        self.evictable = OrderedDict()
        self.demands = deque()

    @property
    def used_bytes(self):
        return self.allocator.used_bytes - self.trimming_bytes

    cpdef Blob allocate_now(self, uint64_t size):
        """A new blob, pinned for its writer, or None if the caller would have to wait for room."""
        cdef Block block = None if self.demands else self.allocator.allocate(size)
        cdef Blob blob
        if block is None:
            return None
        blob = self._new_blob(size)
        blob.block = block
        return blob

    def allocate(self, uint64_t size, callback):
        """Calls back with `(blob, None)`, pinned for its writer, or with `(None, error)`."""
        cdef Demand demand = Demand()
        demand.size = size
        demand.callback = callback
        self._demand(demand)

    cpdef int seal(self, Blob blob) except -1:
        """Ends the writing of a blob, and drops the writer's pin."""
        if blob.file:
            blob.is_busy = True
            self.disk.checksum(blob.file, blob.size, partial(self._summed, blob))
        return self.unpin(blob)

    cpdef int pin(self, Blob blob) except -1:
        blob.pins += 1
        if blob.pins == 1:
            self.pinned_bytes += blob.size
            self.evictable.pop(blob, None)
        return 0

    cpdef int unpin(self, Blob blob) except -1:
        assert blob.pins, "a blob was unpinned too often"
        blob.pins -= 1
        if blob.pins == 0:
            self.pinned_bytes -= blob.size
            self._settle(blob)
        return 0

    cpdef int discard(self, Blob blob) except -1:
        """Marks a blob as no longer needed. It is freed once its pins and disk jobs have ended."""
        blob.is_discarded = True
        return self._settle(blob)

    cdef int touch(self, Blob blob) except -1:
        """Notes a use of a blob that took no pin, so that it is evicted last."""
        if blob in self.evictable:
            self.evictable.move_to_end(blob)
        return 0

    def restore(self, Blob blob not None, callback):
        """Makes a pinned blob readable, and calls back with None or an error."""
        cdef Demand demand
        if is_readable(blob):
            callback(None)
        elif blob.restore_callbacks is not None:
            blob.restore_callbacks.append(callback)
        else:
            blob.restore_callbacks = [callback]
            self.pin(blob)
            demand = Demand()
            demand.size = blob.size
            demand.blob = blob
            self._demand(demand)

    def trim(self):
        """Gives free blocks' pages back to the system. Returns whether a trim is under way."""
        cdef Block block
        for block in self.allocator.take_dirty(TRIM_BYTES):
            self.trimming_bytes += block.size
            self.disk.punch(block.offset, block.size, partial(self._trimmed, block))
        return self.trimming_bytes > 0

    cdef Blob _new_blob(self, uint64_t size):
        cdef Blob blob = Blob.__new__(Blob)
        blob.size = size
        blob.pins = 1
        self.pinned_bytes += size
        self.blob_count += 1
        self.allocation_count += 1
        return blob

    cdef int _settle(self, Blob blob) except -1:
        """Once a blob has no pin or disk job, frees it if discarded, or else makes it evictable."""
        if blob.pins or blob.is_busy:
            return 0
        blob.is_mapped = False
        if blob.is_discarded:
            self.evictable.pop(blob, None)
            self.blob_count -= 1
            if blob.block is not None:
                self.allocator.free(blob.block)
                blob.block = None
            if blob.file:
                self.disk.remove(blob.file)
                self.disk_bytes -= blob.size
                blob.file = 0
        elif blob.block is not None:
            self.evictable[blob] = None
        return self._advance()

    def _demand(self, Demand demand):
        self.demands.append(demand)
        self._advance()

    cdef int _advance(self) except -1:
        cdef Demand demand
        cdef Block block
        if self.is_advancing or not self.demands:
            return 0
        self.is_advancing = True
        while self.demands:
            demand = self.demands[0]
            block = self.allocator.allocate(demand.size)
            if block is None and demand.size <= self.capacity_bytes:
                if not self.trimming_bytes and self._make_room(demand.size):
                    continue
                if self.spilling_bytes or self.trimming_bytes:
                    break
            self.demands.popleft()
            self.spill_failed = False
            self._serve(demand, block)
        self.is_advancing = False
        return 0

    cdef bint _make_room(self, uint64_t size) except -1:
        """Evicts one blob that is on disk already and returns True, or else starts spilling."""
        cdef Blob blob
        cdef list unspilled = []
        cdef uint64_t planned_bytes = self.spilling_bytes
        for blob in self.evictable:
            if blob.file:
                del self.evictable[blob]
                self.allocator.free(blob.block)
                blob.block = None
                return True
            if not self.spill_failed:
                if planned_bytes >= size:
                    break
                planned_bytes += blob.size
                unspilled.append(blob)
        for blob in unspilled:
            del self.evictable[blob]
            blob.is_busy = True
            self.spilling_bytes += blob.size
            self.last_file += 1
            done = partial(self._spilled, blob, self.last_file)
            self.disk.spill(self.last_file, blob.block.offset, blob.size, done)
        return False

    def _serve(self, Demand demand, Block block):
        """Meets a demand from the arena, or from disk if `block` is None."""
        cdef Blob blob = demand.blob
        if blob is not None:
            done = partial(self._restored, blob, block)
            offset = None if block is None else block.offset
            self.disk.restore(blob.file, offset, blob.size, blob.checksum, done)
        elif block is not None:
            blob = self._new_blob(demand.size)
            blob.block = block
            demand.callback(blob, None)
        else:
            self.last_file += 1
            done = partial(self._created, demand, self.last_file)
            self.disk.create(self.last_file, demand.size, done)

    def _spilled(self, Blob blob, uint64_t file, checksum, error):
        blob.is_busy = False
        self.spilling_bytes -= blob.size
        if error is None:
            blob.file = file
            blob.checksum = checksum
            self.disk_bytes += blob.size
            if blob.pins == 0:
                self.allocator.free(blob.block)
                blob.block = None
        else:
            self.spill_failed = len(self.demands) > 0
        self._settle(blob)
        self._advance()

    def _restored(self, Blob blob, Block block, _, error):
        if error is None:
            blob.block = block
            blob.is_mapped = block is None
        elif block is not None:
            self.allocator.free(block)
        callbacks, blob.restore_callbacks = blob.restore_callbacks, None
        for callback in callbacks:
            callback(error)
        self.unpin(blob)
        self._advance()

    def _created(self, Demand demand, uint64_t file, _, error):
        cdef Blob blob
        if error is None:
            blob = self._new_blob(demand.size)
            blob.file = file
            blob.is_mapped = True
            self.disk_bytes += blob.size
            demand.callback(blob, None)
            return
        demand.failures += 1
        if demand.failures < ATTEMPTS:
            self.disk.later(RETRY_S, partial(self._demand, demand))
        else:
            demand.callback(None, error)

    def _summed(self, Blob blob, checksum, error):
        # The error may be temporary, such as a lack of descriptors, so the file is kept unchecked.
        blob.checksum = None if error else checksum
        blob.is_busy = False
        self._settle(blob)

    def _trimmed(self, Block block, _result, _error):
        self.trimming_bytes -= block.size
        self.allocator.free(block, False)
        self._advance()
