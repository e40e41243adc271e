"""The C event loop, with Python callbacks. The GIL is free whenever no callback runs.

An exception in a callback is a broken invariant: it stops the loop, and run() raises it.
"""

cimport cython
from libc.stdint cimport uint64_t

from os import strerror


cdef int check(int result, str call) except -1:
    if result < 0:
        raise OSError(-result, f"{strerror(-result)} in {call}")
    return 0


cdef class Turn:
    cdef bint take(self) except -1:
        """Runs before every sleep. Returns whether there is more to do at once."""
        return False


cdef void on_event(void* data, int fd, int events) noexcept with gil:
    (<Loop>data)._call((<Loop>data).watchers.get(fd))


cdef void on_signal(void* data, int number) noexcept with gil:
    (<Loop>data)._call((<Loop>data).signal_handlers.get(number))


cdef void on_timer(void* data) noexcept with gil:
    cdef Timer timer = <Timer>data
    callback = timer.callback
    timer.cancel()
    timer.loop._call(callback)


cdef int on_turn(void* data) noexcept with gil:
    try:
        return (<Loop>data).turn.take()
    except BaseException as error:
        (<Loop>data)._fail(error)
        return 1


@cython.final
cdef class Timer:
    def cancel(self):
        evl_timer_stop(self.loop.loop, &self.timer)
        self.loop.timers.discard(self)
        self.callback = None


@cython.final
cdef class Loop:
    def __cinit__(self):
        self.watchers = {}
        self.signal_handlers = {}
        self.timers = set()
        check(evl_new(&self.loop), "epoll_create1(EPOLL_CLOEXEC)")

    def watch(self, int fd, callback, bint readable=True, bint writable=False):
        cdef int events = (EVL_READ if readable else 0) | (EVL_WRITE if writable else 0)
        cdef int result = evl_watch(self.loop, fd, events, on_event, <void*>self)
        if result < 0:
            check(result, f"epoll_ctl({fd=}, {readable=}, {writable=})")
        self.watchers[fd] = callback

    def unwatch(self, int fd):
        """Stops watching `fd`. Call this before the descriptor's number is used again."""
        if self.watchers.pop(fd, None) is not None:
            evl_unwatch(self.loop, fd)

    def later(self, double delay_s, callback):
        cdef Timer timer = Timer()
        timer.loop = self
        timer.callback = callback
        check(
            evl_timer_start(
                self.loop, &timer.timer, <uint64_t>(delay_s * 1e9), on_timer, <void*>timer
            ),
            "evl_timer_start",
        )
        self.timers.add(timer)
        return timer

    def on_signal(self, int number, callback):
        self.signal_handlers[number] = callback
        cdef int result = evl_signal(self.loop, number, on_signal, <void*>self)
        check(result, f"sigaction({number}), or in the eventfd(0) that it wakes")

    def stop(self):
        evl_stop(self.loop)

    def run(self, Turn turn not None):
        """Runs until stop(). A loop lasts as long as its process."""
        cdef int result
        self.turn = turn
        evl_before_sleep(self.loop, on_turn, <void*>self)
        with nogil:
            result = evl_run(self.loop)
        if self.failure is not None:
            raise self.failure
        check(result, f"epoll_wait({len(self.watchers)} descriptors)")

    cdef void _call(self, object callback) noexcept:
        if self.failure is None:
            try:
                callback()
            except BaseException as error:
                self._fail(error)

    cdef void _fail(self, object error) noexcept:
        self.failure = error
        evl_stop(self.loop)
