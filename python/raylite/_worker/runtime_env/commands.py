"""Runs the programs of a set-up, with their output in its log."""

from __future__ import annotations

import shlex
import subprocess
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from raylite._base.exits import describe_exit
from raylite._client.runtime_env.requirements import redact

_SHOWN_LINES = 40
_LINE_LENGTH = 280  # All the shown lines must fit in a message to the daemon.


class SetupError(Exception):
    """The message continues "A runtime_env could not be set up on NODE: "."""


class Commands:
    def __init__(
        self, variables: dict[str, str], folder: str, tell: Callable[[str, str], None]
    ) -> None:
        self.variables = variables
        self.folder = folder
        self._tell = tell

    def begin(self, activity: str) -> None:
        """Say what is being done, for the reports on a slow set-up."""
        self._tell("activity", redact(activity)[:_LINE_LENGTH])

    def run(self, what: str, command: list[str], **variables: str) -> None:
        _log(redact(f"$ {shlex.join(command)}"))
        last_lines: deque[str] = deque(maxlen=_SHOWN_LINES)
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env={**self.variables, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdout is not None
            for data in process.stdout:
                if line := redact(data.decode(errors="replace").rstrip()):
                    _log(line)
                    last_lines.append(f"  {line[:_LINE_LENGTH]}")
                    self._tell("line", last_lines[-1])
        if process.returncode:
            output = "\n".join([" Its output ends:", *last_lines]) if last_lines else ""
            raise SetupError(f"{what} {describe_exit(process.returncode)}.{output}")


def _log(line: str) -> None:
    with suppress(OSError, UnicodeError):  # A full disk must not hide the installer's error.
        print(line)
