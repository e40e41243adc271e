cimport cython


@cython.final
cdef class Chores:
    cdef object pending  # a deque of generators
    cdef public Py_ssize_t batch_size  # how many records or tasks one step may handle

    cpdef int start(self, object steps) except -1
    cdef int step(self) except -1
