cimport cython
from libc.stdint cimport int64_t


cdef enum:
    UNIT = 10_000

ctypedef struct Need:
    Py_ssize_t index
    int64_t amount


@cython.final
cdef class Shape:
    cdef readonly dict amounts  # by resource name, as the user gave them
    cdef Need* needs
    cdef Py_ssize_t count
    cdef Py_ssize_t width  # the largest index in `needs`, plus one
    cdef int64_t cpu
    cdef int64_t gpu


@cython.final
cdef class Resources:
    # The index in the arrays of each resource name. All of a daemon's Resources share this dict, so
    # that one Shape can be used with any of them.
    cdef dict indexes
    cdef Py_ssize_t width
    cdef int64_t* totals
    cdef int64_t* available  # negative for the CPU while resumed tasks oversubscribe it
    cdef int64_t* reserved  # what the present pass of the local scheduler saves up for older work
    cdef dict gpu_shares  # by GPU number: the free share; None for another node's resources

    cpdef Shape shape(self, dict amounts)
    cpdef bint fits(self, Shape shape) except -1
    cpdef Py_ssize_t room_for(self, Shape shape, bint when_idle) except -1
    cdef bint has_spare(self, Shape shape) except -1
    cdef bint is_overdrawn(self, Shape shape) except -1
    cdef void reserve(self, Shape shape, int times) noexcept
    cdef void add(self, Shape shape, Py_ssize_t times) noexcept
    cdef void refund(self, Shape shape) noexcept
    cpdef tuple acquire(self, Shape shape)
    cpdef int release(self, Shape shape, tuple gpus) except -1
    cdef void lend_cpu(self, Shape shape, int direction) noexcept
    cdef Py_ssize_t _index(self, str name) except -1
    cdef int _widen(self, Py_ssize_t width) except -1
    cdef tuple _choose_gpus(self, int64_t amount)
