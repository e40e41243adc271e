"""What the commands share: parsing, exit codes, and reaching a cluster.

The exit code is 2 for a mistake in the command, and 1 for any other failure.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from raylite import exceptions
from raylite._base.limits import describe_failure
from raylite._cli.text import safe

ANSWER_S = 30.0


class Failure(Exception):
    """Ends a command with this message."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**{**settings, "allow_abbrev": False})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.typed = args  # For a command that runs itself again.
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        # A misspelt flag is echoed with its value, which may be a secret.
        message = re.sub(r"(?<=://)\S*@|(?<=password[= ])\S+(?= --|$)", "***", message)
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def add_ignored(parser: argparse.ArgumentParser, *flags: str, has_value: bool = True) -> None:
    """Accept flags of Ray's that can do no harm. `run` warns of them."""
    for flag in flags:
        parser.add_argument(flag, action=_Ignore, nargs=None if has_value else 0)


class _Ignore(argparse.Action):
    def __init__(self, option_strings: list[str], dest: str, nargs: int | None) -> None:
        super().__init__(option_strings, "ignored", nargs, default=(), help=argparse.SUPPRESS)

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if str(values).lower() != "false":  # Whatever that turns off, raylite does not have.
            namespace.ignored = (*namespace.ignored, self.option_strings[0])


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


def warn(text: str) -> None:
    print(safe(f"Warning: {text}", "\n"), file=sys.stderr)


def run(parser: Parser, command: Callable[[dict[str, Any]], None], options: dict[str, Any]) -> int:
    if ignored := dict.fromkeys(options.pop("ignored")):
        warn(f"raylite has no use for {', '.join(ignored)}, and goes on without.")
    try:
        command(options)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As with `raylite status | head -1`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Failure, ConnectionError, TimeoutError, exceptions.RayError) as error:
        print(safe(f"{parser.prog}: {error}", "\n\t"), file=sys.stderr)
        return 1
    except OSError as error:
        print(describe_failure(f"run `{parser.prog}`", error), file=sys.stderr)
        return 1
    return 0
