"""The flags that several `raylite` commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

from raylite._base.commands import add_ignored

ANSWER_S = 30.0  # How long a command waits for a node to answer one request.


def add_log_flags(parser: argparse.ArgumentParser) -> None:
    add_ignored(parser, "--log-style", "--log-color")
    add_ignored(parser, "-v", "--verbose", has_value=False)


def add_temp_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--temp-dir",
        dest="_temp_dir",
        metavar="FOLDER",
        type=os.path.abspath,
        help="where sessions are kept (default: raylite-UID in $RAYLITE_TMPDIR or /tmp)",
    )


def add_tls_flags(add: Callable[..., object]) -> None:
    add(
        "--tls",
        action=argparse.BooleanOptionalAction,
        help="whether the links between nodes are encrypted; all must agree (default: yes, unless "
        "$RAYLITE_TLS is 0)",
    )


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--address", metavar="HOST:PORT", help="the head (default: $RAYLITE_ADDRESS, else auto)")
    add("--token-file", metavar="FILE", help="the cluster's token, on a machine with no node")
    add_temp_dir(parser)


def json_value(text: str) -> Any:
    import json

    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not JSON ({error}). Quote it for the shell, with double quotes inside."
        ) from None
