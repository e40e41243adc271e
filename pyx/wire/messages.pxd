cimport cython


cdef class Message:
    cdef readonly tuple wire  # the name of its class, then the value of each field

    cdef tuple checked_wire(self)


@cython.final
cdef class Builder:
    cdef tuple name  # the start of the wire form

    cdef Message build(self, tuple fields)


@cython.final
cdef class Dispatcher:
    cdef readonly dict kinds  # by name: the classes of the messages that have handlers
    cdef readonly dict handlers  # by the same names

    cpdef check(self, object wire)
    cpdef dispatch(self, object sender, tuple wire)
