"""Patterns in the language of .gitignore.

pathspec is not used, because `working_dir` must work with only raylite's base dependencies.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from raylite._base.text_files import read_lines

_TOKEN = re.compile(
    r"(?P<folders>(?<![^/])\*{2,}/)|(?P<rest>(?<![^/])\*{2,}$)|(?P<star>\*+)|(?P<one>\?)"
    r"|\[(?P<negated>[!^]?)(?P<members>(?:\[:\w+:\]|\\.|.)(?:\[:\w+:\]|\\.|[^\]])*)\]"
    r"|\\?(?P<literal>.)"
)
_COMMENT_OR_BLANK = re.compile(r"^\s*(#.*)?$")
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?")
_WILDCARDS = {"folders": "(?:[^/]+/)*", "rest": ".+", "star": "[^/]*", "one": "[^/]"}
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


class Pattern(NamedTuple):
    regex: re.Pattern[str]
    is_negated: bool
    is_for_folders: bool
    line: str
    file: str

    @property
    def has_name(self) -> bool:
        """Whether the pattern is more than wildcards, as `build/*` is and `/*` is not."""
        return bool(self.line.strip("!*/"))


def read(file: str, folder: str, ignores_case: bool) -> list[Pattern]:
    """Read an ignore file. A pattern that could not match what it seems to name is an error."""
    return parse(read_lines(file, _COMMENT_OR_BLANK), as_utf8(folder), ignores_case, file)


def parse(
    lines: Iterable[str], folder: str = "", ignores_case: bool = False, file: str = ""
) -> list[Pattern]:
    """`folder` is where the patterns apply: empty, or a relative path that ends in a slash."""
    patterns, flags = [], re.DOTALL | (re.IGNORECASE if ignores_case else 0)
    for line in lines:
        line = re.sub(r"(?<!\\) +$", "", _composed(line))
        text = line.removeprefix("!").removesuffix("/")
        if text and not line.startswith("#"):
            depth = "" if "/" in text else _WILDCARDS["folders"]
            body = "".join(map(_translate, _TOKEN.finditer(text.removeprefix("/"))))
            regex = re.compile(re.escape(_composed(folder)) + depth + body, flags)
            patterns.append(Pattern(regex, line.startswith("!"), line.endswith("/"), line, file))
    return patterns


def ignoring_pattern(patterns: list[Pattern], path: str, is_folder: bool) -> Pattern | None:
    """Return the pattern that ignores a path. The caller leaves out what is in ignored folders."""
    pattern = last_match(patterns, path, is_folder)
    return None if pattern is None or pattern.is_negated else pattern


def last_match(patterns: list[Pattern], path: str, is_folder: bool) -> Pattern | None:
    path = _composed(path)
    for pattern in reversed(patterns):
        if (is_folder or not pattern.is_for_folders) and pattern.regex.fullmatch(path):
            return pattern
    return None


def as_utf8(name: str) -> str:
    """Decode a file's name as UTF-8 whatever the locale, so that nodes get the same bytes."""
    return os.fsencode(name).decode(errors="surrogateescape")


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _translate(token: re.Match[str]) -> str:
    if token.lastgroup in _WILDCARDS:
        return _WILDCARDS[token.lastgroup]
    if token.lastgroup == "literal":
        return re.escape(token["literal"])
    members = ""
    for name, first, last in _MEMBER.findall(token["members"]):
        members += _CLASSES.get(name, "") if name else re.escape(first)
        if last > first:
            members += f"-{re.escape(last)}"
    return f"(?!/)[{'^' if token['negated'] else ''}{members}]" if members else "(?!)"
