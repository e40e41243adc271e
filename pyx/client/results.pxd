from libc.stdint cimport uint64_t

from raylite._core.client.client cimport Client, Reply
from raylite._core.client.refs cimport ObjectRef
from raylite._core.serialization.decoder cimport Decoder


cdef Decoder open_reply(Client client, Reply reply, uint64_t deadline_ns)
cpdef object get(Client client, object wanted, object timeout_s)
