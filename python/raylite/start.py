"""Starts a node that runs by itself: `python -m raylite.start --head`."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
from typing import Any

from raylite import _control, exceptions
from raylite._init_options import check_init_options
from raylite._node import launch
from raylite._system.exits import describe_exit
from raylite._system.limits import describe_failure
from raylite._system.logfile import log_tail

__all__ = ["main"]


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    if not options.pop("head"):
        parser.error("pass --head, to start a node on this machine")
    block = options.pop("block")
    try:
        check_init_options(options)
        pid, sock, session = launch.start_daemon(options, is_standalone=True)
        with sock:
            _control.close_all(launch.await_welcome(sock, session)[1])
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    except OSError as error:
        parser.exit(1, f"{describe_failure('start raylite', error)}\n")
    except exceptions.RayError as error:
        parser.exit(1, f"{error}\n")

    if block:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: os.kill(pid, signal.SIGTERM))
    address = "auto" if options["_temp_dir"] is None else session.path
    print(
        f"A raylite node is running (pid {pid}).\n"
        f"  Attach with:  raylite.init(address={address!r})\n"
        f"  Its logs:     {session.logs}\n"
        f"  Stop it with: {'Ctrl-C' if block else f'kill {pid}'}",
        flush=True,
    )
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if block else 0
    if code:
        session.remove_spill()
        log = session.daemon_log
        print(
            f"The daemon {describe_exit(code)}. Its log is {log}.{log_tail(log)}", file=sys.stderr
        )
    return int(code != 0)


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        example = """'{"name": 1}'"""
        raise argparse.ArgumentTypeError(
            f"{text!r} is not JSON ({error}). Write it like {example}"
        ) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m raylite.start",
        description="Start a node that drivers on this machine can attach to.",
    )
    add = parser.add_argument
    add("--head", action="store_true", help="start a node (required)")
    add("--block", action="store_true", help="stay until the node stops, and stop it on Ctrl-C")
    add("--num-cpus", type=int, help="default: what the affinity mask and cgroup quota allow")
    add("--num-gpus", type=int, help="default: the visible NVIDIA GPUs")
    add("--resources", type=_json_object, help="custom resources, as a JSON object")
    add("--labels", type=_json_object, help="labels, as a JSON object")
    add("--memory", dest="_memory", metavar="BYTES", type=int, help="the 'memory' resource")
    add("--object-store-memory", metavar="BYTES", type=int, help="default: 30%% of what is free")
    add("--object-spilling-directory", metavar="FOLDER", help="default: in the session's folder")
    add("--temp-dir", dest="_temp_dir", metavar="FOLDER", type=os.path.abspath, help="for sessions")
    add("--node-ip-address", dest="_node_ip_address", metavar="IP", help="shown by nodes()")
    add("--node-name", dest="_node_name", metavar="NAME", help="shown by nodes()")
    return parser


if __name__ == "__main__":
    sys.exit(main())
