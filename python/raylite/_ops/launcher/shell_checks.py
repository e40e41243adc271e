"""Finds the mistakes in the file's commands that show without running them.

This reads shell only roughly. What it cannot make out it lets pass, for the host to judge.
"""

from __future__ import annotations

import argparse
import re
import shlex
import shutil
import subprocess
from itertools import takewhile
from typing import NoReturn

from raylite._base.commands import Parser
from raylite._base.validators import show, suggest
from raylite._cli import start
from raylite._cli.common import add_log_flags
from raylite._ops.launcher.document import Value

# Flags of `ray start` that the hosts leave out, and why.
DROPPED = {
    "--autoscaling-config": "There is no autoscaler: `raylite up` starts the workers itself.",
    "--block": "A start command must return, and the node runs on without it.",
}
_PREFIX = re.compile(r"\w+=.*|nohup|env|exec|time|if|then|else|do|[{!]", re.DOTALL)
# These run a command without the variables by which `ray` means raylite.
_ESCAPES = {"sudo", "doas", "su", "runuser", "ssh", "docker", "podman", "systemd-run"}
_NODE_COMMAND = re.compile(r"(?<![\w.-])ray(?:lite)? +(?:start|stop)\b")


class _Flags(Parser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class Checker:
    def __init__(self) -> None:
        self._parser = _Flags()
        start.add_arguments(self._parser)
        add_log_flags(self._parser)
        self._head_port: int | None = None
        self._dialled: list[tuple[Value, int]] = []
        self._ignored: dict[str, Value] = {}

    def read(self, section: Value) -> list[str]:
        if section.name == "head_start_ray_commands" and section.is_empty:
            self._head_port = start.DEFAULT_PORT
        commands = []
        for value in section.items():
            if (text := value.text("a command")) and _is_valid_shell(value, text):
                commands.append(text)
                for words in _simple_commands(text):
                    self._check(value, words, section.name)
        return commands

    def finish(self) -> None:
        for value, port in self._dialled:
            if self._head_port not in (None, port):
                value.mistake(
                    f"The workers dial port {port}, but the head starts with --port="
                    f"{self._head_port}. Write --address=$RAYLITE_HEAD_ADDRESS."
                )
        if self._ignored:
            first = next(iter(self._ignored.values()))
            first.warn(f"raylite has no use for {', '.join(self._ignored)}, and goes on without.")

    def _check(self, value: Value, words: list[str], section: str) -> None:
        prefix = list(takewhile(_PREFIX.fullmatch, words))
        program, *rest = words[len(prefix) :] or [""]
        line = " ".join([program, *rest])
        if re.search(r"\bpip[\d.]* install\b.* ray(?![\w./-])", line):
            value.warn("This installs Ray, which the cluster does not use. You can remove it.")
        if program in ("ray", "raylite"):
            if rest[:1] == ["start"]:
                self._check_start(value, rest[1:], section)
        elif found := _NODE_COMMAND.search(line):
            is_escape = program.rpartition("/")[2] in _ESCAPES or program in ("-i", "-")
            if is_escape or program.endswith("/ray"):
                value.mistake(
                    f"`{show(line)[1:-1]}` could run Ray itself, or nodes that `raylite down` "
                    f"would not find. Write plain `{found[0]}`."
                )

    def _check_start(self, value: Value, words: list[str], section: str) -> None:
        flags = self._read_flags(value, words)
        if not section.endswith("_start_ray_commands"):
            value.mistake(f"{section} starts a node. Move that to the start commands.")
        elif "$" in flags:
            return
        elif section.startswith("head"):
            if "--head" in flags:
                port = flags.get("--port", str(start.DEFAULT_PORT))
                self._head_port = int(port) if port.isdecimal() else None
            elif "--address" not in flags:
                value.mistake("The head's `ray start` lacks --head. Add it.")
        elif "--head" in flags or "--address" not in flags:
            value.mistake(
                "A worker's `ray start` needs --address=$RAY_HEAD_IP:6379, and no --head."
            )
        elif found := re.fullmatch(r"\$\{?RAY_HEAD_IP\}?(?::(\d+))?", flags["--address"]):
            if found[1]:
                self._dialled.append((value, int(found[1])))
            else:
                value.mistake("--address lacks the port. Write --address=$RAY_HEAD_IP:6379.")

    def _read_flags(self, value: Value, words: list[str]) -> dict[str, str]:
        """Return the values by flag. The key "$" shows that a variable may hold more flags."""
        actions: dict[str, argparse.Action] = self._parser._option_string_actions
        flags = {}
        while words:
            word = words.pop(0)
            flag, equals, text = word.partition("=")
            has_value = bool(words) and not equals and not words[0].startswith("-")
            if "$" in flag:
                flags["$"] = word
                continue
            if flag not in actions:
                hint = suggest(flag, actions)
                hint = hint if hint.endswith("?") else "See `raylite start --help`."
                value.mistake(f"`ray start` does not take {show(flag)}. {hint}")
                del words[: int(has_value)]
                flags["$"] = word
                continue
            given = [word]
            if has_value and actions[flag].nargs != 0:
                text = words.pop(0)
                given.append(text)
            flags[actions[flag].option_strings[0]] = text
            if flag in DROPPED:
                value.warn(f"raylite ignores {flag}. {DROPPED[flag]}")
            elif "$" not in text or actions[flag].dest == "refused":
                try:
                    ignored = self._parser.parse_args(given).ignored
                except ValueError as error:
                    value.mistake(f"In `ray start`, {str(error).rstrip('.')}.")
                else:
                    self._ignored = dict.fromkeys(ignored, value) | self._ignored
        return flags


def _is_valid_shell(value: Value, text: str) -> bool:
    if not (bash := shutil.which("bash")):
        return True
    done = subprocess.run([bash, "-n", "-O", "extglob"], input=text.encode(), capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").partition("\n")[0]
        problem = re.sub(r"^.*?line \d+: ", "", said)
        value.mistake(f"bash cannot read this command: {problem}. Check its quotes and brackets.")
    return not done.returncode


def _simple_commands(text: str) -> list[list[str]]:
    """Split at `;`, `&&` and the like, with substitutions as variables and no redirections."""
    text = re.sub(r"(?m)(^|\s)#.*$", "", text.replace("\\\n", ""))
    count = 1
    while count:
        text, count = re.subn(r"\$\(\(?[^()]*\)\)?|`[^`]*`", "$_", text)
    lexer = shlex.shlex(
        re.sub(r"\s\d(?=[<>])", " ", text), posix=True, punctuation_chars="();<>|&\n"
    )
    lexer.whitespace, lexer.commenters, lexer.whitespace_split = " \t\r", "", True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word and not word.strip("<>&|") and word.strip("&|"):
                next(lexer, None)
            elif word and not word.strip(lexer.punctuation_chars):
                commands.append([])
            else:
                commands[-1].append(word)
    except ValueError:  # As with a lone quote in a here-document.
        commands.pop()
    return [words for words in commands if words]
