"""How a reader refuses bytes. The reading itself is inline, in cursor.pxd."""

from libc.stdint cimport uint64_t


class MalformedError(ValueError):
    """A frame or a value is not what any raylite writes."""


cdef int overrun(uint64_t size, uint64_t left) except -1:
    raise MalformedError(f"Malformed data: {size} bytes announced, {left} left.")


cdef int misplaced(int form) except -1:
    raise MalformedError(f"Malformed frame: a value of form {form} cannot stand here.")
