from libc.stdint cimport uint64_t

from raylite._core.client.client cimport Client, Reply
from raylite._core.serialization.decoder cimport Decoder


cdef bint await_fetch(Client client, Reply reply, uint64_t deadline_ns) except -1
cdef Decoder open_reply(Client client, Reply reply)
cpdef object get(Client client, object wanted, object timeout_s)
