from libc.stdint cimport uint32_t, uint64_t

from raylite._core.wire.layout cimport rl_frame


cdef extern from "raylite/event_log.h" nogil:
    enum:
        RL_MESSAGE, RL_STARTED, RL_EXITED

    ctypedef struct rl_event_log:
        uint64_t now_ns

    void rl_note(rl_event_log* event_log, uint32_t kind, uint32_t who)
    void rl_note_frame(rl_event_log* event_log, const rl_frame* frame, uint32_t pid)
    void rl_describe_last(rl_event_log* event_log, const char* text)


cdef rl_event_log event_log

cpdef int note(uint32_t kind, uint32_t who, str text) except -1
cdef int describe_last(str text) except -1
