"""Holding and watching objects whose home is another node, and serving the nodes that hold ours.

A node is one holder, however many of its processes hold the object. See post.pyx for the rule
that keeps a release from overtaking a hold.
"""

cimport cython

from raylite._core.cluster.post cimport Post
from raylite._core.scheduler.objects cimport ObjectTable, error_value, is_here
from raylite._core.scheduler.records cimport Member, Record
from raylite._core.wire.ids cimport id_from_bytes, id_to_bytes
from raylite._core.wire.layout cimport RL_HEAD_KEY, rl_id


@cython.final
cdef class Holds:
    def __cinit__(self, Post post not None, ObjectTable objects not None):
        self.post = post
        self.objects = objects
        post.handlers.update(
            hold=self._hold, release=self._release, watch=self._watch, ready=self._ready,
            free=self._free,
        )

    cdef int register(self, Record record) except -1:
        cdef Member home
        if record.id.node == RL_HEAD_KEY:
            return 0  # a detached actor, which no count keeps alive
        home = self.post.home_of(&record.id)
        if home.is_alive and home is not self.post.me:
            record.is_registered = True
            return self.post.send_hold(home, id_to_bytes(&record.id))
        if record.attachment is None and not is_here(record):
            self.objects.complete(record, lost_with(home, record), None, None, True)
        return 0

    cdef int let_go(self, Record record) except -1:
        binary = id_to_bytes(&record.id)
        if record.is_registered:
            record.is_registered = record.is_watched = False
            self.post.send_after_holds(self.post.home_of(&record.id), ("release", binary))
        if record.locations is not None:
            for member in record.locations:
                self.post.send_after_holds(member, ("free", binary))
            record.locations = None
        return 0

    cdef int watch(self, Record record) except -1:
        record.is_watched = True
        return self.post.send(self.post.home_of(&record.id), ("watch", id_to_bytes(&record.id)))

    cdef tuple describe(self, Record record, size_t limit):
        """A ready object, as the arguments of _ready(). A value over `limit` is left out."""
        binary = id_to_bytes(&record.id)
        if record.is_error or (record.data is not None and <size_t>len(record.data) <= limit):
            return binary, record.data, record.is_error, 0, 0
        if record.data is not None:
            return binary, None, False, len(record.data), self.post.me.key
        if record.blob is not None:
            return binary, None, False, record.blob.size, self.post.me.key
        return binary, None, False, record.size, record.place

    cdef Record learn(self, Record record, bytes data, bint is_error, size, place):
        """Takes in what describe() said on another node."""
        if data is None and not record.is_ready:
            record.size = size
            record.place = place
        if record.is_foreign and (data is not None or not record.is_ready):
            self.objects.complete(record, data, None, None, is_error)
        return record

    cdef int home_gone(self, Record record, Member home) except -1:
        """The home of a foreign object has died, or has been drained."""
        cdef bint was_watched = record.is_watched
        record.is_registered = record.is_watched = False
        self.objects.stop_keeping(record)
        self.register(record)
        return self.watch(record) if was_watched and not record.is_ready else 0

    cdef Record own(self, bytes binary):
        cdef rl_id id = id_from_bytes(binary)
        return self.objects.require_own(&id)

    def _hold(self, Member holder, bytes binary):
        self.objects.take(holder, self.own(binary))
        self.post.send(holder, ("held",))

    def _release(self, Member holder, bytes binary):
        self.objects.give_up(holder, self.objects.lookup(binary))

    def _watch(self, Member watcher, bytes binary):
        cdef Record record = self.own(binary)
        record.is_unread = False
        self.objects.watch(watcher, record)

    def _ready(self, Member _home, bytes binary, bytes data, bint is_error, size, place):
        cdef Record record = self.objects.lookup(binary)
        if record is not None:
            self.learn(record, data, is_error, size, place)

    def _free(self, Member _home, bytes binary):
        cdef Record record = self.objects.lookup(binary)
        if record is not None:
            self.objects.stop_keeping(record)


cdef bytes lost_with(Member home, Record record):
    if home.is_alive:
        kind, cause = "ObjectLostError", "it was freed before its home was drained."
    elif not home.facts:
        kind, cause = "ObjectLostError", (
            "its ref comes from a session that has since ended. Create the object again."
        )
    else:
        kind, cause = "OwnerDiedError", (
            f"its home, {home}, is dead: {home.reason}. An object's home is the node where put() "
            "or .remote() was called. Make it on a node that lasts, or remove nodes with "
            "`raylite drain`."
        )
    return error_value(kind, f"Object {record.hex()} is lost: {cause}", {"object_id": record.hex()})
