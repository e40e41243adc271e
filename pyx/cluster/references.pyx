"""References and watches across nodes: this node's on foreign objects, and other nodes' on its own.

A node counts as one reference on the owner node, however many of its processes hold the ref. See
bus.pyx for the release barrier, which keeps a release from overtaking a new reference.
"""

cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.objects cimport ObjectTable, error_value
from raylite._core.scheduler.records cimport UNSENT_BYTES, Member, Record, is_here, size_of
from raylite._core.wire.ids cimport id_from_bytes, id_to_bytes
from raylite._core.wire.layout cimport RL_HEAD_KEY, RL_SHORT_ERROR_BYTES, rl_id

from collections import deque
from functools import partial

cdef enum:
    MESSAGE_BYTES = 1024  # counted for each value that is sent, so that few go in one turn


@cython.final
cdef class References:
    def __cinit__(self, MessageBus bus not None, ObjectTable objects not None):
        self.bus = bus
        self.objects = objects
        self.wanted_values = {}
        bus.on(bus.messages.AddReference, self._add_reference)
        bus.on(bus.messages.RemoveReference, self._remove_reference)
        bus.on(bus.messages.WatchObject, self._watch)
        bus.on(bus.messages.ObjectReady, self._ready)
        bus.on(bus.messages.FreeCopy, self._free)

    cdef int register(self, Record record) except -1:
        cdef Member owner
        if record.id.node == RL_HEAD_KEY:
            return 0  # a detached actor, whose life does not depend on references
        owner = self.bus.owner_of(&record.id)
        if owner.is_alive and owner is not self.bus.me:
            record.registered_key = owner.key
            return self.bus.send_add_reference(owner, id_to_bytes(&record.id))
        if record.attachment is None and not is_here(record):
            self.objects.complete(record, lost_with(owner, record), None, None, True)
        return 0

    cdef int release_remote(self, Record record) except -1:
        object_id = id_to_bytes(&record.id)
        if record.registered_key:
            record.registered_key = record.is_watched = False
            message = self.bus.messages.RemoveReference(object_id)
            self.bus.send_after_barrier(self.bus.owner_of(&record.id), message)
        if record.locations is not None:
            for member in record.locations:
                self.bus.send_after_barrier(member, self.bus.messages.FreeCopy(object_id))
            record.locations = None
        return 0

    cdef int watch(self, Record record) except -1:
        record.is_watched = True
        message = self.bus.messages.WatchObject(id_to_bytes(&record.id))
        return self.bus.send(self.bus.owner_of(&record.id), message)

    cdef int send_ready(self, Member member, Record record) except -1:
        """Tells a node that an object is ready. A node that is behind pulls the value later."""
        cdef tuple fields = self.describe(
            record, <size_t>-1 if self._has_room(member) else RL_SHORT_ERROR_BYTES
        )
        member.outbox_bytes += 0 if fields[1] is None else len(fields[1])
        return self.bus.send(member, self.bus.messages.ObjectReady(*fields))

    cdef int send_value(self, Member member, Record record) except -1:
        """Sends a node a small value that it has asked for, once there is room on the link."""
        record.ref_count += 1
        self.wanted_values.setdefault(member, deque()).append(record)
        return 0

    cdef int send_values(self) except -1:
        cdef Member member
        cdef Record record
        if not self.wanted_values:
            return 0
        for member, records in list(self.wanted_values.items()):
            while records and (self._has_room(member) or not member.is_alive):
                record = records.popleft()
                size = size_of(record) + MESSAGE_BYTES
                self.reading_bytes += size
                self.objects.packs.read(record, partial(self._read, member, record.binary(), size))
                self.objects.release(record)
            if not records:
                del self.wanted_values[member]
        return 0

    cdef bint can_send_values(self) except -1:
        return len(self.wanted_values) > 0 and any([
            self._has_room(<Member>member) for member in self.wanted_values
        ])

    cdef inline bint _has_room(self, Member member) noexcept:
        return member.unacknowledged_bytes + member.outbox_bytes + self.reading_bytes < UNSENT_BYTES

    def _read(self, Member member, bytes object_id, size, bytes data, bint is_error):
        self.reading_bytes -= size
        member.outbox_bytes += size
        self.bus.send(member, self.bus.messages.ObjectReady(object_id, data, is_error, 0, 0))

    cdef tuple describe(self, Record record, size_t limit):
        """A ready object, as the fields of ObjectReady. A value over `limit` is left out."""
        cdef bytes data = self.objects.packs.value_now(record) if size_of(record) <= limit else None
        object_id = id_to_bytes(&record.id)
        if data is not None:
            return object_id, data, record.is_error, 0, 0
        key = self.bus.me.key if is_here(record) else record.location_key
        return object_id, None, record.is_error, size_of(record), key

    cdef Record learn(self, Record record, bytes data, bint is_error, size, location_key):
        """Updates a record with the fields that describe() returned on another node."""
        if data is None and not record.is_ready:
            record.size = size
            record.location_key = location_key
        if record.is_foreign and (data is not None or not record.is_ready):
            self.objects.complete(record, data, None, None, is_error)
        return record

    cdef int owner_gone(self, Record record, Member owner) except -1:
        """Handles a foreign object whose owner node has died or been drained.

        This node registers with the successor, if there is one. Otherwise the object is lost,
        unless its value is here.
        """
        cdef bint was_watched = record.is_watched
        record.registered_key = record.is_watched = False
        self.objects.stop_keeping(record)
        self.register(record)
        return self.watch(record) if was_watched and not record.is_ready else 0

    cdef Record own(self, bytes object_id):
        cdef rl_id id = id_from_bytes(object_id)
        return self.objects.require_own(&id)

    def _add_reference(self, Member holder, bytes object_id):
        self.objects.add_reference(holder, self.own(object_id))
        self.bus.send(holder, self.bus.messages.ReferenceAdded())

    def _remove_reference(self, Member holder, bytes object_id):
        self.objects.remove_reference(holder, self.objects.lookup(object_id))

    def _watch(self, Member watcher, bytes object_id):
        cdef Record record = self.own(object_id)
        record.is_unread = False
        self.objects.watch(watcher, record)

    def _ready(self, Member _owner, bytes object_id, bytes data, bint is_error, size, location_key):
        cdef Record record = self.objects.lookup(object_id)
        if record is not None:
            self.learn(record, data, is_error, size, location_key)

    def _free(self, Member _owner, bytes object_id):
        cdef Record record = self.objects.lookup(object_id)
        if record is not None:
            self.objects.stop_keeping(record)


cdef bytes lost_with(Member owner, Record record):
    if owner.is_alive:
        kind, cause = "ObjectLostError", "it was freed before its owner node was drained."
    elif not owner.facts:
        kind, cause = "ObjectLostError", (
            "its ref comes from a session that has since ended, or from a node that died long "
            "ago. Create the object again."
        )
    else:
        kind, cause = "OwnerDiedError", (
            f"its owner node, {owner}, is dead: {owner.reason}. An object's owner node is the node "
            "where put() or .remote() was called. Make it on a node that lasts, or remove nodes "
            "with `raylite drain`."
        )
    return error_value(kind, f"Object {record.hex()} is lost: {cause}", {"object_id": record.hex()})
