cimport cython
from libc.stdint cimport uint32_t, uint64_t

from raylite._core.client.connection cimport Connection
from raylite._core.wire.ids cimport Identified, IdTable, Resolver, flag
from raylite._core.wire.layout cimport rl_id, rl_value

cdef enum State:
    UNWATCHED  # the daemon has not been asked to say when the object is ready
    AWAITED
    ELSEWHERE  # the object is ready, and its value is on another node
    PULLING  # the daemon has been asked to bring that value here
    LOCAL


@cython.final
cdef class RefTable(Resolver):
    cdef Connection connection
    cdef IdTable refs  # borrowed pointers to ObjectRefs; each removes itself when it is freed
    cdef rl_id last_id
    cdef readonly size_t pin_count
    cdef uint64_t cached_bytes  # of the refs' copies of their values
    cdef uint64_t cache_limit_bytes
    # By object id: the Reply for which a get() has timed out, so that the next get() can go on.
    cdef dict unfinished_fetches
    # After shutdown, a descriptor that makes the daemon keep this process's pins for as long as it
    # is open. It is dropped with the last Pin. See raylite._client.runtime.
    cdef public object pin_lifetime_fd

    cdef rl_id reserve(self, uint32_t count) noexcept
    cdef ObjectRef adopt(self, const rl_id* id, State state)
    cdef ObjectRef find(self, const rl_id* id)
    cdef bint has_room_for(self, uint64_t size) noexcept
    cdef void cache(self, ObjectRef ref, bytes data) noexcept
    cdef Pin adopt_pin(self, const rl_id* id, const rl_value* value)


@cython.final
@cython.no_gc
cdef class ObjectRef(Identified):
    cdef RefTable table
    cdef unsigned char state  # a State. Small fields keep a ref to 64 bytes.
    cdef flag has_reference  # the daemon counts a reference from this process; dealloc releases it
    cdef flag is_error
    cdef flag has_callbacks
    cdef uint32_t stamp  # lets wait() find duplicates without a set
    cdef bytes data  # a copy of a small value; None until ready, or if the value must be fetched
    cdef object __weakref__


@cython.final
@cython.no_gc
cdef class Pin:
    cdef RefTable table
    cdef rl_id id
    cdef rl_value location
    cdef object mapping


cdef inline bint is_made(ObjectRef ref) noexcept:
    return ref.state >= ELSEWHERE
