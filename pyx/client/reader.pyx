"""A caller's position in a generator's stream. pyx/scheduler/streams.pyx is the daemon's side.

Moving to the next item runs no Python code, so neither Ctrl-C nor another thread can leave the
position half updated.
"""

cimport cython
from libc.stdint cimport uint64_t

from raylite._core.client.client cimport Client
from raylite._core.client.refs cimport UNWATCHED, ObjectRef
from raylite._core.serialization.decoder cimport decode_plain
from raylite._core.wire.layout cimport rl_id


@cython.final
cdef class Reader:
    cdef Client client
    cdef ObjectRef completed  # the task's result, which is ready before the end marker is
    cdef readonly ObjectRef next
    cdef uint64_t index  # the position of `next` in the stream
    cdef bint is_throttled
    cdef bint has_ended

    def __init__(self, Client client not None, ObjectRef completed not None, bint is_throttled):
        self.client = client
        self.completed = completed
        self.is_throttled = is_throttled
        self._take_over(0)

    def __del__(self):
        if self.next is not None and not (self.has_ended or self.client.closed):
            requests = self.client.runtime.requests
            self.client.tell(requests.DropGenerator(self.completed.binary(), self.index + 1))

    def is_spent(self):
        """Whether take() has nothing more to give."""
        return self.has_ended or (self._is_at_end() and not self.completed.is_error)

    def take(self, ObjectRef ref not None):
        """Moves past `ref`, which is ready, and returns it, or None if another thread took it."""
        if ref is not self.next:
            return None
        if self._is_at_end():
            is_spent, self.has_ended = self.is_spent(), True
            if is_spent:
                raise StopIteration
            return self.completed
        self._take_over(self.index + 1)
        if self.is_throttled:
            requests = self.client.runtime.requests
            self.client.tell(requests.MarkItemsRead(self.completed.binary(), self.index))
        return ref

    cdef bint _is_at_end(self) except -1:
        return self.next.is_error and self.next.data is not None and (
            decode_plain(self.next.data)[0] == "ObjectRefStreamEndOfStreamError"
        )

    cdef int _take_over(self, uint64_t index) except -1:
        """Makes the item at `index` next, adopting the reference that the daemon added for it."""
        cdef rl_id id = self.completed.id
        id.serial += 1 + index
        self.next = self.client.refs.adopt(&id, UNWATCHED)
        self.next.has_reference = True
        self.index = index
        return 0
