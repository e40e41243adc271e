cimport cython
from libc.stdint cimport uint64_t


cdef extern from "evloop.h" nogil:
    enum:
        EVL_READ, EVL_WRITE

    ctypedef struct evl_loop
    ctypedef struct evl_timer:
        pass

    int evl_new(evl_loop** out)
    int evl_watch(
        evl_loop* loop, int fd, int events, void (*callback)(void*, int, int) noexcept, void* data
    )
    int evl_unwatch(evl_loop* loop, int fd)
    int evl_timer_start(
        evl_loop* loop, evl_timer* timer, uint64_t delay_ns, void (*callback)(void*) noexcept,
        void* data,
    )
    void evl_timer_stop(evl_loop* loop, evl_timer* timer)
    int evl_signal(evl_loop* loop, int number, void (*callback)(void*, int) noexcept, void* data)
    void evl_before_sleep(evl_loop* loop, int (*hook)(void*) noexcept, void* data)
    int evl_run(evl_loop* loop)
    void evl_stop(evl_loop* loop)


cdef class Turn:
    cdef bint take(self) except -1


@cython.final
cdef class Loop:
    cdef evl_loop* loop
    cdef dict watchers  # callbacks, by descriptor
    cdef dict signal_handlers
    cdef set timers  # keeps the running Timers alive, since the C loop points into them
    cdef Turn turn
    cdef object failure  # the exception that a callback raised, which run() raises again

    cdef void _call(self, object callback) noexcept
    cdef void _fail(self, object error) noexcept


@cython.final
cdef class Timer:
    cdef Loop loop
    cdef evl_timer timer
    cdef object callback
