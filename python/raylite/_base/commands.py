"""What the `raylite` and `rllib` commands share: parsing, warnings and exit codes.

The exit code is 2 for a mistake in the command, and 1 for any other failure.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from raylite._base.limits import describe_failure
from raylite._base.text import safe


class Failure(Exception):
    """Ends a command with exit code 1, after printing the exception's message."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**{**settings, "allow_abbrev": False})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.typed = args  # The arguments, for a command that runs itself again.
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
        if (
            str(values).lower() != "false"
        ):  # Turning off a feature that raylite lacks needs no warning.
            namespace.ignored = (*namespace.ignored, self.option_strings[0])


def warn(text: str) -> None:
    print(safe(f"Warning: {text}", "\n"), file=sys.stderr)


def run(
    parser: Parser,
    command: Callable[[dict[str, Any]], None],
    options: dict[str, Any],
    expected: type[Exception],
) -> int:
    """Run a command and return its exit code. An `expected` error is shown with no traceback."""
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
    except (Failure, ConnectionError, TimeoutError, expected) as error:
        print(safe(f"{parser.prog}: {error}", "\n\t"), file=sys.stderr)
        return 1
    except OSError as error:
        print(describe_failure(f"run `{parser.prog}`", error), file=sys.stderr)
        return 1
    return 0
