"""Keeps a dump of the stacks from killing the process.

faulthandler reads other threads' frames without a lock, and a frame that changes meanwhile can lead
it to a bad address. So faulthandler's signal handler runs inside this module's, which abandons the
dump at a fault. faulthandler then believes that it is still dumping, and writes no more stacks in
this process.
"""

from libc.errno cimport errno

from os import strerror


cdef extern from *:
    r"""
    #include <errno.h>
    #include <pthread.h>
    #include <setjmp.h>
    #include <signal.h>
    #include <unistd.h>

    static struct sigaction rl_dump_action, rl_segv_action, rl_bus_action;
    static sigjmp_buf rl_dump_escape;
    static pthread_t rl_dumper;
    static int rl_dump_fd, rl_is_dumping;

    static void rl_on_dump_fault(int number, siginfo_t *info, void *context) {
        (void)context;
        if (info->si_code > 0 && pthread_equal(pthread_self(), rl_dumper))
            siglongjmp(rl_dump_escape, 1);
        /* The dump did not cause this signal. Restore the earlier handler, which gets the signal
         * when the instruction faults again or, if the signal was sent, from raise(). */
        sigaction(number, number == SIGSEGV ? &rl_segv_action : &rl_bus_action, NULL);
        if (info->si_code <= 0)
            raise(number);
    }

    static void rl_on_dump_signal(int number) {
        struct sigaction guard = {.sa_flags = SA_SIGINFO | SA_ONSTACK};
        int saved_errno = errno;
        if (__atomic_exchange_n(&rl_is_dumping, 1, __ATOMIC_SEQ_CST))
            return;
        rl_dumper = pthread_self();
        guard.sa_sigaction = rl_on_dump_fault;
        sigaction(SIGSEGV, &guard, &rl_segv_action);
        sigaction(SIGBUS, &guard, &rl_bus_action);
        if (!sigsetjmp(rl_dump_escape, 1))
            rl_dump_action.sa_handler(number);
        sigaction(SIGSEGV, &rl_segv_action, NULL);
        sigaction(SIGBUS, &rl_bus_action, NULL);
        __atomic_store_n(&rl_is_dumping, 0, __ATOMIC_SEQ_CST);
        (void)!write(rl_dump_fd, "", 1);
        errno = saved_errno;
    }

    static int rl_guard_dumps(int number, int fd) {
        struct sigaction action = {.sa_flags = SA_RESTART};
        action.sa_handler = rl_on_dump_signal;
        rl_dump_fd = fd;
        return sigaction(number, &action, &rl_dump_action);
    }
    """
    int rl_guard_dumps(int number, int fd)


def guard_dumps(int signal_number, int fd):
    """Guards the dumps on a signal, and has each dump end with a zero byte on `fd`.

    Call this once, after `faulthandler.register` for the same signal.
    """
    if rl_guard_dumps(signal_number, fd) < 0:
        raise OSError(errno, f"{strerror(errno)} in sigaction({signal_number})")
