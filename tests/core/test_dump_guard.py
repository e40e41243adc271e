"""A dump of the stacks that reads a bad address is abandoned. Other faults still kill."""

import signal


def test_only_a_fault_inside_the_dump_is_survived(start_python):
    script = start_python(
        "-c",
        """if True:
        import ctypes, resource, signal
        from raylite._core.client.dump_guard import guard_dumps

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGSEGV, None)
        libc.signal(signal.SIGUSR1, libc.strlen)  # It takes the signal's number for an address.
        guard_dumps(signal.SIGUSR1, 1)
        for _ in range(2):
            signal.raise_signal(signal.SIGUSR1)
        print("alive")
        libc.strlen(8)
        """,
    )
    assert script.finish(-signal.SIGSEGV).stdout == "\0\0alive\n"
