"""Has the kernel refuse one system call, as a container's filter does."""

import ctypes
import errno
import struct

import pytest

from raylite._base.machine import architecture

_NUMBERS = {
    "bind": 49,
    "epoll_create1": 291,
    "epoll_ctl": 233,
    "epoll_wait": 232,
    "eventfd2": 290,
    "ftruncate": 77,
    "memfd_create": 319,
    "mkdir": 83,
    "pwrite64": 18,
    "sendmsg": 46,
    "socketpair": 53,
    "unlink": 87,
}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_FAIL, _ALLOW = 0x0005_0000, 0x7FFF_0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2


def refusing(name, code=errno.EPERM):
    """Return a `preexec_fn`. The filter binds that child and its descendants."""
    if architecture() != "x86_64":
        pytest.skip("the numbers of the calls are x86_64's")
    steps = [
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, _NUMBERS[name]),
        (_RETURN, 0, 0, _FAIL | code),
        (_RETURN, 0, 0, _ALLOW),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl

    def install():
        header = struct.pack("HP", len(steps), ctypes.addressof(program))
        assert prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        assert prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), header) == 0

    return install
