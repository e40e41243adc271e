"""Calls of Python's C API. `ctypes` reaches them too, but a build of Python may lack that."""

from cpython.object cimport PyObject
from libc.stdlib cimport exit


cdef extern from "Python.h":
    int PyThreadState_SetAsyncExc(unsigned long thread, PyObject* exception)
    int Py_AtExit(void (*function)() noexcept nogil)


def raise_in_thread(unsigned long thread, exception):
    """Has a thread raise `exception` at its next Python instruction. Returns whether it exists.

    None withdraws an exception that has yet to be raised.
    """
    return PyThreadState_SetAsyncExc(thread, NULL if exception is None else <PyObject*>exception)


cdef void exit_with_failure() noexcept nogil:
    exit(1)


def fail_at_exit():
    """Makes the process exit with 1 once Python has finalised. An exit handler cannot do that."""
    Py_AtExit(exit_with_failure)
