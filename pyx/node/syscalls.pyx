"""The system calls that the daemon needs and the standard library lacks."""

from libc.errno cimport errno
from libc.stdint cimport uint64_t
from posix.types cimport off_t

from os import strerror


cdef extern from "<fcntl.h>" nogil:
    enum:
        FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE

    int fallocate(int fd, int mode, off_t offset, off_t size)


cdef extern from "<sys/prctl.h>" nogil:
    enum:
        PR_SET_CHILD_SUBREAPER

    int prctl(int option, ...)


def punch_hole(int fd, uint64_t offset, uint64_t size):
    """Frees the pages behind part of a file, which then reads as zeros."""
    cdef int code = 0
    with nogil:
        if fallocate(fd, FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE, offset, size) < 0:
            code = errno
    if code:
        raise OSError(code, f"{strerror(code)} in fallocate({fd=}, {offset=}, {size=})")


def adopt_orphans():
    """Makes this process the parent of its orphaned descendants, if the system allows it."""
    return prctl(PR_SET_CHILD_SUBREAPER, 1UL, 0UL, 0UL, 0UL) == 0
