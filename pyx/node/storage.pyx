"""Clients' dealings with the store: room to write in, values written, and pins for reading.

Each pin also counts as a reference, so an array view keeps its object alive after the last
ObjectRef has gone.
"""

cimport cython
from libc.stdint cimport uint64_t
from posix.unistd cimport pwrite

from raylite._core.node.outbox cimport Outbox, Peer
from raylite._core.scheduler.objects cimport is_here
from raylite._core.scheduler.records cimport Record
from raylite._core.store.store cimport Blob, is_readable
from raylite._core.wire.cursor cimport misplaced, value_bytes, value_refs
from raylite._core.wire.ids cimport IdTable
from raylite._core.wire.layout cimport RL_INLINE, RL_STORED, rl_id, rl_value

from functools import partial

from raylite._core.wire.cursor import MalformedError


@cython.final
cdef class Storage:
    def __cinit__(self, Outbox outbox not None, int arena_fd, errors):
        self.outbox = outbox
        self.store = outbox.store
        self.objects = outbox.objects
        self.arena_fd = arena_fd
        self.errors = errors

    cdef int allocate(self, Peer peer, uint64_t number, uint64_t size) except -1:
        cdef Blob blob
        if number in peer.allocations:
            raise MalformedError(f"Malformed frame: the allocation {number} exists already.")
        blob = self.store.allocate_now(size)
        peer.allocations[number] = blob
        if blob is not None:
            return self.outbox.reply_with_place(peer, number, NULL, blob)
        self.store.allocate(size, partial(self._allocated, peer, number, size))
        return 0

    def _allocated(self, Peer peer, uint64_t number, uint64_t size, Blob blob, error):
        if blob is None:
            peer.allocations.pop(number, None)
            self.outbox.reply(peer, number, self.errors.full(size, error), True)
            return
        self.outbox.reply_with_place(peer, number, NULL, blob)
        if peer.allocations.get(number, blob) is None:
            peer.allocations[number] = blob
        else:
            self._drop(blob)

    cdef int abandon(self, Peer peer, uint64_t number) except -1:
        blob = peer.allocations.pop(number, None)
        if blob is not None:
            self._drop(blob)
        return 0

    def _drop(self, Blob blob):
        self.store.discard(blob)
        self.store.unpin(blob)

    cdef list records_of(self, const rl_id* ids, size_t count):
        cdef size_t index
        return [self.objects.require(&ids[index]) for index in range(count)] if count else None

    cdef int accept(self, Peer peer, Record record, const rl_value* value) except -1:
        """Completes `record` with a value that the peer wrote. With no record, drops the value."""
        cdef list nested
        cdef Blob blob
        if record is None:
            return 0 if value.form == RL_INLINE else self.abandon(peer, value.place)
        nested = self.records_of(value_refs(value), value.ref_count)
        if value.form != RL_INLINE:
            if value.form != RL_STORED:
                misplaced(value.form)
            blob = peer.allocations.pop(value.place, None)
            if blob is None:
                raise MalformedError(f"Malformed frame: there is no allocation {value.place}.")
            self.store.seal(blob)
            return self.objects.complete(record, None, blob, nested, False)
        self.objects.complete(record, value_bytes(value)[:value.size], None, nested, value.is_error)
        if record.data is not None and self.outbox.is_over_budget(record):
            record.ref_count += 1
            self.store.allocate(value.size, partial(self._move_to_store, record))
        return 0

    def _move_to_store(self, Record record, Blob blob, _error):
        """Moves an inline value into `blob`. If that cannot be done, the value stays inline."""
        cdef Py_ssize_t size = len(record.data)
        if blob is not None and blob.block is not None and (
            pwrite(self.arena_fd, <const char*>record.data, size, blob.block.offset) == size
        ):
            self.objects.inline_bytes -= size
            record.data = None
            record.blob = blob
            self.store.seal(blob)
        elif blob is not None:
            self._drop(blob)
        self.objects.release(record)

    cdef int fetch(self, Peer peer, uint64_t number, const rl_id* id) except -1:
        cdef Record record = self.objects.require(id)
        if not is_here(record):
            return self.objects.neighbours.pull(record, partial(self._pulled, peer, number, record))
        if record.blob is None:
            return self.outbox.reply(peer, number, record.data, record.is_error)
        self.pin(peer.pins, record)
        if is_readable(record.blob):
            return self.outbox.reply_with_place(peer, number, id, record.blob)
        self.store.restore(record.blob, partial(self._restored, peer, number, record))
        return 0

    def _pulled(self, Peer peer, uint64_t number, Record record, bytes error):
        if error is not None:
            self.outbox.reply(peer, number, error, True)
        elif peer.is_open:
            self.fetch(peer, number, &record.id)

    def _restored(self, Peer peer, uint64_t number, Record record, error):
        if error is None:
            self.outbox.reply_with_place(peer, number, &record.id, record.blob)
        else:
            self.outbox.reply(peer, number, self.errors.unreadable(record, error), True)
            self.unpin(peer.pins, record)

    cdef int pin(self, IdTable pins, Record record) except -1:
        pins.increment(&record.id)
        record.ref_count += 1
        return self.store.pin(record.blob)

    cdef int unpin(self, IdTable pins, Record record) except -1:
        if record is not None and pins.decrement(&record.id):
            self.store.unpin(record.blob)
            self.objects.release(record)
        return 0

    def copy_pins(self, Peer peer not None):
        """Adds a pin on each object that the peer pins. Pass the result to unpin_all() to undo."""
        cdef IdTable pins = IdTable()
        for object_id in peer.pins.keys():
            self.pin(pins, self.objects.lookup(object_id))
        return pins

    cpdef int unpin_all(self, IdTable pins) except -1:
        cdef Record record
        for object_id in pins.keys():
            record = self.objects.lookup(object_id)
            while pins.get(&record.id):
                self.unpin(pins, record)
        return 0
