"""Under srun: make a cluster of the job step, run a command on it once, and clean up.

As in: srun raylite slurm -- python train.py
"""

from __future__ import annotations

import argparse
import math
import os
import sys
from typing import Any

from raylite._cli.common import add_temp_dir, add_tls_flags, json_value

_TIMEOUT_S = 300.0
_OWN_FLAGS = "interface", "shared_dir", "keep_logs", "timeout", "tls", "node_timeout"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("entrypoint", metavar="-- COMMAND", nargs=argparse.REMAINDER)
    add("--interface", metavar="NAME", help="the network between nodes (default: from the routes)")
    add(
        "--shared-dir",
        metavar="FOLDER",
        type=os.path.abspath,
        default=os.path.expanduser("~"),
        help="where rank 0 leaves the token for the others (default: your home folder)",
    )
    add("--keep-logs", metavar="FOLDER", type=os.path.abspath, help="copy the logs here at the end")
    add(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=_TIMEOUT_S,
        help=f"how long the ranks wait for each other (default: {_TIMEOUT_S:g})",
    )
    add_tls_flags(add)
    add("--node-timeout", metavar="SECONDS", type=float, help="as for `raylite start`")
    add_temp_dir(parser)
    add = parser.add_argument_group("each node").add_argument
    add("--num-cpus", metavar="N", type=int, help="default: what Slurm has given it")
    add("--num-gpus", metavar="N", type=int, help="default: what Slurm has given it")
    add("--resources", metavar="JSON", type=json_value, help="custom ones")
    add("--object-store-memory", metavar="BYTES", type=int, help="default: 30%% of its memory")
    add("--object-spilling-directory", metavar="FOLDER", help="default: in the temp folder")


def run(options: dict[str, Any]) -> None:
    from raylite._client.init_options import check_init_options
    from raylite._client.node_settings import uses_tls
    from raylite._ops.slurm.ranks import Rank
    from raylite._ops.slurm.step import Step

    command = options.pop("entrypoint")
    command = command[command[:1] == ["--"] :]
    if not command:
        raise ValueError("Give the command after --, as in: srun raylite slurm -- python train.py")
    settings = {name: options.pop(name) for name in _OWN_FLAGS}
    settings["tls"] = uses_tls(settings["tls"])
    if not 0 < settings["timeout"] < math.inf:
        raise ValueError(f"--timeout must be finite and above 0, not {settings['timeout']}.")
    check_init_options(options)
    if code := Rank(Step(os.environ), settings, options).run(command):
        sys.exit(code)
