"""The commands that take a cluster's file: `up`, `down`, `exec`, `submit`, `attach` and `rsync-*`.

The launcher itself is imported only when one of them runs.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

from raylite._base.commands import Parser, add_ignored, run
from raylite.exceptions import RayError

SUMMARIES = {
    "up": "Prepare the hosts in a cluster's file and start their nodes, or bring them up to date.",
    "down": "Stop the nodes of a cluster's file.",
    "exec": "Run a shell command on the head of a cluster's file.",
    "submit": "Send a Python script to the head of a cluster's file, and run it there.",
    "attach": "Open a shell on the head of a cluster's file.",
    "rsync-up": "Copy files to the head of a cluster's file, or its file_mounts to all hosts.",
    "rsync-down": "Copy files from the head of a cluster's file.",
}
NAMES = {name: name for name in SUMMARIES} | {
    "create_or_update": "up",
    "create-or-update": "up",
    "teardown": "down",
    "rsync_up": "rsync-up",
    "rsync_down": "rsync-down",
}


def main(name: str, arguments: list[str]) -> int:
    """Split the arguments at `--` here, since argparse would mix the program's flags with ours."""
    name = NAMES[name]
    parser = Parser(prog=f"raylite {name}", description=SUMMARIES[name])
    parser.add_argument("file", metavar="CLUSTER.yaml")
    add_name_flag(parser)
    add_ignored(parser, "--log-style", "--log-color")
    add_ignored(parser, "--no-config-cache", has_value=False)
    parser.add_argument("--disable-usage-stats", action="store_true", help=argparse.SUPPRESS)
    if name != "up":
        add_ignored(parser, "-v", "--verbose", has_value=False)
    _add_arguments(parser, name)
    rest: list[str] = []
    if name in ("exec", "submit") and "--" in arguments:
        index = arguments.index("--")
        arguments, rest = arguments[:index], arguments[index + 1 :]
    known, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        hint = " Put the program's own flags after `--`." * (name in ("exec", "submit"))
        parser.error(f"unrecognized arguments: {' '.join(unknown)}.{hint}")
    options = vars(known)
    options["words"] = [*options.get("words", ()), *rest]
    from raylite._ops.launcher import commands

    command = getattr(commands, f"run_{name.replace('-', '_')}")
    return run(parser, command, options, RayError) or int(options.get("exit_code", 0))


def add_name_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--cluster-name", metavar="NAME", help="in place of cluster_name")


def _add_arguments(parser: Parser, name: str) -> None:
    add = parser.add_argument

    def switch(*flags: str, help: str, group: Any = parser) -> None:
        group.add_argument(*flags, action="store_true", help=help)

    if name == "up":
        add("--wheels", metavar="FOLDER", type=os.path.abspath, help="in place of the file's")
        switch("--check", help="only check the file, and show what it asks for")
        group = parser.add_mutually_exclusive_group()
        switch("--no-restart", help="leave running nodes alone, whatever changed", group=group)
        switch("--restart-only", help="restart all nodes, and run no setup command", group=group)
        switch("--redo-setup", help="run the setup commands, even if they are unchanged")
        switch("-v", "--verbose", help="show what the commands print")
        switch("--use-normal-shells", help="run commands without the hosts' login files")
        add(
            "--use-login-shells",
            dest="use_normal_shells",
            action="store_false",
            help=argparse.SUPPRESS,
        )
        switch("-y", "--yes", help=argparse.SUPPRESS)  # Nothing is asked.
        add("--max-workers", metavar="N", type=int, help="start only the first N of worker_ips")
        add_ignored(parser, "--min-workers")
        add_ignored(parser, "--redirect-command-output", has_value=False)
        return
    if name == "down":
        switch("-y", "--yes", help="do not ask, even on a terminal")
        switch("--workers-only", help="leave the head running")
        switch("--keep-min-workers", help=argparse.SUPPRESS)
        return
    add("--node-ip", metavar="HOST", help="another host of the file, in place of the head")
    if name.startswith("rsync"):
        add("source", metavar="SOURCE", nargs="?", help="with no paths, the file_mounts are copied")
        add("target", metavar="TARGET", nargs="?")
        if name == "rsync-up":
            switch("-A", "--all-nodes", help="copy to every host")
        return
    switch("--start", help="bring the cluster up first, restarting nothing")
    add(
        "-p",
        "--port-forward",
        metavar="PORT",
        type=port,
        action="append",
        help="a port to reach from here",
    )
    group = parser.add_mutually_exclusive_group()
    for program in ("tmux", "screen"):
        group.add_argument(
            f"--{program}",
            dest="program",
            action="store_const",
            const=program,
            help=f"in {program}, where it outlives the connection",
        )
    if name == "attach":
        switch("-N", "--new", help="begin another session of tmux or screen")
        return
    switch("--stop", help="take the cluster down afterwards", group=group)
    add("--extra-screen-args", help=argparse.SUPPRESS)
    if name == "exec":
        add("words", metavar="COMMAND", nargs="*", help="a line of shell, or words after `--`")
        add("--run-env", choices=("auto", "host"), help=argparse.SUPPRESS)
        return
    add("script", metavar="SCRIPT")
    add("words", metavar="ARGUMENT", nargs="*", help="for the script; put flags after `--`")
    add("--args", help=argparse.SUPPRESS)


def port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535.")
    return int(text)
