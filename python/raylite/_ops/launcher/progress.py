"""Works on many hosts at once, and says what each is doing. No token is ever shown."""

from __future__ import annotations

import re
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Protocol, TypeVar

from raylite._base.commands import Failure
from raylite._base.text import safe
from raylite._ops.launcher.ssh import Connection

_AT_ONCE = 32
_REMINDER_S = 15.0
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_LINK_TOKEN = re.compile(r"(?<=#token=)\w+")  # The dashboard's token, in a printed link.


class _Host(Protocol):
    name: str
    connection: Connection


H = TypeVar("H", bound=_Host)


class Progress:
    def __init__(self, shows_output: bool = False) -> None:
        self.failures: dict[str, str] = {}
        self._shows_output = shows_output
        self._guard = threading.Lock()
        self._secrets: tuple[str, ...] = ()
        self._steps: dict[str, tuple[str, float]] = {}
        self._last_lines: dict[str, str] = {}

    def hide(self, secret: str) -> None:
        with self._guard:
            self._secrets += (secret,) if secret and secret not in self._secrets else ()

    def say(self, name: str, text: str) -> None:
        # A reader that has gone, as with `| head`, must not leave hosts half done.
        with self._guard, suppress(OSError):
            print(f"[{name}] {text}", file=sys.stderr, flush=True)

    def begin(self, name: str, step: str, is_shown: bool) -> None:
        self._steps[name] = step, time.monotonic()
        self._last_lines.pop(name, None)
        if is_shown:
            self.say(name, step)

    def rest(self, name: str) -> None:
        self._steps.pop(name, None)

    def output(self, name: str, line: str) -> str:
        """Note a line that a host printed, and return the line with its secrets masked."""
        for secret in self._secrets:
            line = line.replace(secret, "***")
        line = safe(_LINK_TOKEN.sub("***", _COLOURS.sub("", line)).expandtabs())
        self._last_lines[name] = line
        if self._shows_output:
            self.say(name, f"| {line}")
        return line

    def each(self, hosts: Iterable[H], work: Callable[[H], None]) -> None:
        """Run `work` for each host, in threads. Errors go in `failures`, and stop no other host."""
        hosts = list(hosts)
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            futures = [pool.submit(self._attempt, host, work) for host in hosts]
            while wait(futures, _REMINDER_S).not_done:
                self._remind()
        except BaseException:
            self._steps.clear()
            pool.shutdown(wait=False, cancel_futures=True)
            for host in hosts:
                host.connection.close()
            raise
        finally:
            pool.shutdown()
        for future in futures:
            future.result()

    def fail(self, name: str, problem: object) -> None:
        self.failures[name] = str(problem)
        self.say(name, f"Failed: {str(problem).splitlines()[0]}")

    def raise_failures(self, title: str) -> None:
        if self.failures:
            parts = [f"{name}: {text}" for name, text in sorted(self.failures.items())]
            raise Failure("\n\n".join([title, *parts]))

    def _attempt(self, host: H, work: Callable[[H], None]) -> None:
        try:
            work(host)
        except (Failure, OSError) as error:
            self.fail(host.name, error)
        finally:
            self.rest(host.name)

    def _remind(self) -> None:
        for name, (step, began_at) in self._steps.copy().items():
            if (seconds := time.monotonic() - began_at) >= _REMINDER_S / 2:
                last = self._last_lines.get(name)
                self.say(
                    name, f"{step} ({seconds:.0f} s so far){f' | {last:.100}' if last else ''}"
                )
