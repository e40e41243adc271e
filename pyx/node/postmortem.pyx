"""A daemon's crash reports, and the entry points for a debugger.

This module alone has full debug information in a release build. Since it cimports the records, gdb
learns their layouts from it, and raylite/_ops/debug/gdb_script.py starts from `raylite_roots`.
"""

from raylite._core.scheduler.scheduler cimport Scheduler
from raylite._core.store.store cimport Store
from raylite._core.wire.event_log cimport event_log, rl_event_log

import faulthandler
from os import fsencode, strerror


cdef extern from "<signal.h>":
    int SIGRTMIN


cdef extern from "<sys/prctl.h>":
    enum:
        PR_SET_PTRACER

    int prctl(int option, ...)


cdef extern from "raylite/crash.h":
    ctypedef struct rl_crash_settings:
        const char* heading
        const char* log_path
        const char* core_folder
        int python_signal
        const rl_event_log* event_log

    int rl_catch_crashes(rl_crash_settings settings)
    void rl_write_events(const rl_event_log* event_log, int fd)


cdef extern from *:
    """
    struct raylite_roots {
        void *scheduler, *store, *none;
        const void *event_log;
        int python_version;
    } raylite_roots = {.python_version = PY_VERSION_HEX};
    """
    struct Roots "raylite_roots":
        void* scheduler
        void* store
        void* none
        const void* event_log

    Roots roots "raylite_roots"


cdef list kept = []  # keeps alive the Python objects that C code points to


def catch_crashes(str heading not None, log_path, core_folder):
    """Makes a fatal signal leave a report in the log, opened by `heading` and the signal's name."""
    cdef bytes text = heading.encode(), log = fsencode(log_path), folder = fsencode(core_folder)
    cdef int python_signal = SIGRTMIN + 7
    cdef int result
    kept.append((text, log, folder))
    # Registering a signal is the only public way to get a function that can write Python's stacks
    # from a signal handler. crash.c calls that signal's handler directly.
    faulthandler.register(python_signal, 2)
    result = rl_catch_crashes(rl_crash_settings(text, log, folder, python_signal, &event_log))
    if result < 0:
        raise OSError(-result, f"{strerror(-result)} in sigaltstack or sigaction")


def write_events(int fd):
    rl_write_events(&event_log, fd)


def admit_debugger(unsigned long pid):
    """Lets the process `pid` attach under Yama's ptrace_scope 1. Without Yama this does nothing."""
    prctl(PR_SET_PTRACER, pid, 0UL, 0UL, 0UL)


def show_to_debuggers(Scheduler scheduler not None, Store store not None):
    kept.append((scheduler, store))
    roots.store = <void*>store
    roots.none = <void*>None
    roots.event_log = &event_log
    roots.scheduler = <void*>scheduler
