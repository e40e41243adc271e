"""This process's ring of last events, which only the daemon's loop writes.

include/raylite/event_log.h has the layout.
"""

from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint32_t

from raylite._core.wire.layout cimport rl_now_ns

STARTED = RL_STARTED
EXITED = RL_EXITED


cpdef int note(uint32_t kind, uint32_t who, str text) except -1:
    event_log.now_ns = rl_now_ns()
    rl_note(&event_log, kind, who)
    return describe_last(text)


cdef int describe_last(str text) except -1:
    rl_describe_last(&event_log, PyUnicode_AsUTF8AndSize(text, NULL))
    return 0
