"""The errors for malformed frames and values. The reading itself is inline, in cursor.pxd."""

from libc.stdint cimport uint64_t


class MalformedError(ValueError):
    """A frame or a value has a layout that raylite never writes."""


cdef int overrun(uint64_t size, uint64_t left) except -1:
    raise MalformedError(f"Malformed data: {size} bytes announced, {left} left.")


cdef int misplaced(int form) except -1:
    raise MalformedError(f"Malformed frame: a value of form {form} cannot stand here.")
