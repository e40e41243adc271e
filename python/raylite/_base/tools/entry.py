"""The script that a tool runs: it becomes the daemon or worker whose command handover.py sends.

Descriptors, variables and the true command come over a socket, so that this works under any tool
and in any terminal, and its command line holds no secret. It cannot import raylite, whose place
it has yet to learn, and it does not exec, which valgrind would not follow.
"""

import fcntl
import json
import os
import runpy
import socket
import struct
import sys
from typing import Any

CREDENTIALS = struct.Struct("iII")


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """Return the pid and the user at the other end."""
    pid, uid, _ = CREDENTIALS.unpack(
        sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
    )
    return pid, uid


def _fetch(name: str) -> tuple[dict[str, Any], list[int]]:
    stale = "Nothing waits for this command. It works once, while the program that printed it runs."
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as sock:
        try:
            sock.connect(f"\0{name}")
            if (uid := peer_of(sock)[1]) != os.geteuid():
                sys.exit(f"This command is for user {uid}. Run it as that user.")
            _, fds, _, _ = socket.recv_fds(sock, 1, 3)
        except ConnectionError:
            sys.exit(stale)
        if not fds:
            sys.exit(stale)
        with sock.makefile("rb") as file:
            return json.load(file), fds


def main() -> None:
    offer, received = _fetch(sys.argv[1])
    fds = [fcntl.fcntl(fd, fcntl.F_DUPFD, 4) for fd in received]  # Clear of their targets.
    for fd in received:
        os.close(fd)
    for fd, target in zip(fds, offer["targets"], strict=True):
        os.dup2(fd, target)
        os.close(fd)
    if offer["leads_group"] and os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    # setproctitle finds its room by the variables that are still where the kernel put them.
    os.environ.update({k: v for k, v in offer["variables"].items() if os.environ.get(k) != v})
    arguments = offer["arguments"]
    sys.path[:] = offer["path"]
    if arguments[0] == "-c":
        sys.argv[:] = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv[:] = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
