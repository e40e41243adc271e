"""Clients' dealings with the store: room to write in, values written, and pins for reading.

Each pin also counts as a reference, so an array view keeps its object alive after the last
ObjectRef has gone.
"""

cimport cython
from libc.stdint cimport uint64_t

from raylite._core.node.outbox cimport Outbox, Peer
from raylite._core.scheduler.records cimport Record, is_here
from raylite._core.store.store cimport Blob, is_readable
from raylite._core.wire.cursor cimport misplaced, value_bytes, value_refs, write_value_header
from raylite._core.wire.ids cimport IdTable
from raylite._core.wire.layout cimport RL_INLINE, RL_OBJECT, RL_STORED, rl_id, rl_subject, rl_value

from functools import partial

from raylite._core.wire.cursor import MalformedError


@cython.final
cdef class Storage:
    def __cinit__(self, Outbox outbox not None, errors):
        self.outbox = outbox
        self.store = outbox.store
        self.objects = outbox.objects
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
        return self.objects.complete(
            record, value_bytes(value)[:value.size], None, nested, value.is_error
        )

    cdef int fetch(self, Peer peer, uint64_t number, const rl_id* id) except -1:
        cdef Record record = self.objects.require(id)
        if not is_here(record):
            return self.objects.neighbours.pull(record, partial(self._pulled, peer, number, record))
        if record.blob is None:
            data = self.objects.packs.value_now(record)
            if data is None:
                return self.objects.packs.read(record, partial(self._read, peer, number))
            return self.outbox.reply(peer, number, data, record.is_error)
        self.pin(peer.pins, record)
        if is_readable(record.blob):
            return self.outbox.reply_with_place(peer, number, id, record.blob)
        self.store.restore(record.blob, partial(self._restored, peer, number, record))
        return 0

    def _read(self, Peer peer, uint64_t number, bytes data, bint is_error):
        self.outbox.reply(peer, number, data, is_error)

    def _pulled(self, Peer peer, uint64_t number, Record record, bytes error):
        if error is not None:
            self.outbox.reply(peer, number, error, True)
        elif peer.is_open:
            self.fetch(peer, number, &record.id)

    cdef int pull(self, Peer peer, const rl_id* id) except -1:
        cdef Record record = self.objects.require(id)
        if is_here(record):
            return self.outbox.deliver(peer.process, record)
        return self.objects.neighbours.pull(record, partial(self._tell_pulled, peer, record))

    def _tell_pulled(self, Peer peer, Record record, _error):
        """A pull that has failed is over too. The client gets the error if it reads the value."""
        cdef char* frame
        if peer.is_open:
            frame = self.outbox.begin(peer, RL_OBJECT, 0, sizeof(rl_subject) + sizeof(rl_value))
            (<rl_subject*>frame).id = record.id
            write_value_header(frame + sizeof(rl_subject), RL_STORED, record.is_error, 0, 0)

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
        for object_id in peer.pinned_ids():
            self.pin(pins, self.objects.lookup(object_id))
        return pins

    cpdef int unpin_all(self, IdTable pins) except -1:
        cdef Record record
        for object_id in pins.keys(<size_t>-1):
            record = self.objects.lookup(object_id)
            while pins.get(&record.id):
                self.unpin(pins, record)
        return 0
