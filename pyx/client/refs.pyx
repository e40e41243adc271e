"""Object refs and pins: a process's references to objects.

A process has at most one ObjectRef for each id, so Python's own count does the local counting and
the daemon sees one reference. A process adds and releases its references itself, in order, on its
ring. Adding one late is safe, because a process learns of an id only through something that has a
reference to it already: a value that the process has a ref to, or the task that it is running.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from raylite._core.client.connection cimport Connection
from raylite._core.wire.ids cimport Identified, IdTable, Resolver, id_from_bytes, id_to_bytes
from raylite._core.wire.layout cimport (
    RL_ADD_REFERENCE, RL_RELEASE, RL_UNPIN, rl_id, rl_same_id, rl_value,
)

from types import GenericAlias


cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT"(void* pointer)

cdef enum:
    BYTES_OBJECT_BYTES = 48  # what a bytes object takes beyond its contents


@cython.final
cdef class RefTable(Resolver):
    def __cinit__(
        self, Connection connection not None, uint32_t node, uint32_t client,
        uint64_t cache_limit_bytes,
    ):
        self.cache_limit_bytes = cache_limit_bytes
        self.unfinished_fetches = {}
        self.connection = connection
        self.refs = IdTable()
        self.last_id = rl_id(node, client, 0)

    def from_binary(self, bytes object_id):
        cdef rl_id id = id_from_bytes(object_id)
        return self.resolve(&id)

    def fresh(self, bytes object_id=None):
        """A ref to a new id, for a request that makes the daemon add the record and reference."""
        cdef rl_id id = self.reserve(1) if object_id is None else id_from_bytes(object_id)
        cdef ObjectRef ref = self.adopt(&id, UNWATCHED)
        ref.has_reference = True
        return ref

    cdef rl_id reserve(self, uint32_t count) noexcept:
        """Reserves `count` consecutive new ids, and returns the first."""
        cdef rl_id first = self.last_id
        first.serial += 1
        self.last_id.serial += count
        return first

    cdef ObjectRef adopt(self, const rl_id* id, State state):
        cdef ObjectRef ref = ObjectRef.__new__(ObjectRef)
        ref.id = id[0]
        ref.state = state
        self.refs.set(id, <uintptr_t><void*>ref)
        ref.table = self
        return ref

    cdef ObjectRef find(self, const rl_id* id):
        cdef void* ref = <void*><uintptr_t>self.refs.get(id)
        # A dying ref is still listed while the callbacks of its weak references run.
        return None if ref == NULL or reference_count(ref) == 0 else <ObjectRef>ref

    cdef object resolve(self, const rl_id* id):
        cdef ObjectRef ref = self.find(id)
        if ref is None:
            ref = self.adopt(id, UNWATCHED)
            self.connection.send_id(RL_ADD_REFERENCE, id)
            ref.has_reference = True
        return ref

    cdef bint has_room_for(self, uint64_t size) noexcept:
        return self.cached_bytes + size < self.cache_limit_bytes

    cdef void cache(self, ObjectRef ref, bytes data) noexcept:
        ref.data = data
        self.cached_bytes += len(data) + BYTES_OBJECT_BYTES

    cdef Pin adopt_pin(self, const rl_id* id, const rl_value* value):
        """Wraps a pin that the daemon counts, or is about to. Freeing the Pin unpins the value."""
        cdef Pin pin = Pin.__new__(Pin)
        pin.table = self
        pin.id = id[0]
        pin.location = value[0]
        self.pin_count += 1
        return pin


@cython.final
@cython.no_gc
cdef class ObjectRef(Identified):
    """A value that may not exist yet. Pass it to `get`, `wait` or another task, or await it."""

    def __init__(self, *args, **kwargs):
        raise TypeError("An ObjectRef cannot be made directly. Use put() or .remote().")

    def __dealloc__(self):
        if self.table is None or self.table.refs is None:
            return
        if self.table.refs.get(&self.id) == <uintptr_t><void*>self:
            self.table.refs.remove(&self.id)
        if self.data is not None:
            self.table.cached_bytes -= len(self.data) + BYTES_OBJECT_BYTES
        if self.table.unfinished_fetches:
            self.table.unfinished_fetches.pop(id_to_bytes(&self.id), None)
        if self.has_reference and self.table.connection is not None:
            self.table.connection.send_id(RL_RELEASE, &self.id)

    def __hash__(self):
        return <Py_hash_t>((self.id.serial * 1000003) ^ self.id.client) & 0x7fffffff

    def __eq__(self, other):
        if not isinstance(other, ObjectRef):
            return NotImplemented
        return rl_same_id(&self.id, &(<ObjectRef>other).id)

    def __repr__(self):
        return f"ObjectRef({self.hex()})"

    @classmethod
    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)

    def __copy__(self):
        return self

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        # Bytes pickled outside raylite may be loaded at any time, so the job keeps the object
        # alive.
        return self.table.connection.runtime.keep_for_job(self)

    def _reduce_nested(self):
        return self.table.connection.runtime.reduce_ref(self)

    def future(self):
        """A `concurrent.futures.Future` that gets this object's value or error."""
        return self.table.connection.runtime.future_for(self, False)

    def as_future(self):
        """An asyncio future, in the current event loop, that gets this object's value or error."""
        return self.table.connection.runtime.future_for(self, True).wrap()

    def __await__(self):
        return self.as_future().__await__()

    def is_nil(self):
        return self.id.node == 0


@cython.final
@cython.no_gc
cdef class Pin:
    """Keeps a stored value in place, and mapped, for as long as any view of it lives."""

    def __dealloc__(self):
        if self.table is None or self.table.connection is None:
            return
        self.table.connection.send_id(RL_UNPIN, &self.id)
        self.table.pin_count -= 1
        if self.table.pin_count == 0:
            self.table.pin_lifetime_fd = None
