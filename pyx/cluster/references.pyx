"""References and watches across nodes: this node's on foreign objects, and other nodes' on its own.

A node counts as one reference on the owner node, however many of its processes hold the ref. See
bus.pyx for the release barrier, which keeps a release from overtaking a new reference.
"""

cimport cython

from raylite._core.cluster.bus cimport MessageBus
from raylite._core.scheduler.objects cimport ObjectTable, error_value, is_here
from raylite._core.scheduler.records cimport Member, Record
from raylite._core.wire.ids cimport id_from_bytes, id_to_bytes
from raylite._core.wire.layout cimport RL_HEAD_KEY, rl_id


@cython.final
cdef class References:
    def __cinit__(self, MessageBus bus not None, ObjectTable objects not None):
        self.bus = bus
        self.objects = objects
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
            record.is_registered = True
            return self.bus.send_add_reference(owner, id_to_bytes(&record.id))
        if record.attachment is None and not is_here(record):
            self.objects.complete(record, lost_with(owner, record), None, None, True)
        return 0

    cdef int release_remote(self, Record record) except -1:
        object_id = id_to_bytes(&record.id)
        if record.is_registered:
            record.is_registered = record.is_watched = False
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
        message = self.bus.messages.ObjectReady(*self.describe(record, <size_t>-1))
        return self.bus.send(member, message)

    cdef tuple describe(self, Record record, size_t limit):
        """A ready object, as the fields of ObjectReady. A value over `limit` is left out."""
        object_id = id_to_bytes(&record.id)
        if record.is_error or (record.data is not None and <size_t>len(record.data) <= limit):
            return object_id, record.data, record.is_error, 0, 0
        if record.data is not None:
            return object_id, None, False, len(record.data), self.bus.me.key
        if record.blob is not None:
            return object_id, None, False, record.blob.size, self.bus.me.key
        return object_id, None, False, record.size, record.location_key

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
        record.is_registered = record.is_watched = False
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
            "its ref comes from a session that has since ended. Create the object again."
        )
    else:
        kind, cause = "OwnerDiedError", (
            f"its owner node, {owner}, is dead: {owner.reason}. An object's owner node is the node "
            "where put() or .remote() was called. Make it on a node that lasts, or remove nodes "
            "with `raylite drain`."
        )
    return error_value(kind, f"Object {record.hex()} is lost: {cause}", {"object_id": record.hex()})
