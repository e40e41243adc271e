"""Patterns in the language of .gitignore."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

_TOKEN = re.compile(
    r"(?P<folders>(?<![^/])\*{2,}/)|(?P<rest>(?<![^/])\*{2,}$)|(?P<star>\*+)|(?P<one>\?)"
    r"|\[(?P<negated>[!^]?)(?P<members>(?:\[:\w+:\]|\\.|.)(?:\[:\w+:\]|\\.|[^\]])*)\]"
    r"|\\?(?P<literal>.)"
)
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
        """Whether it is more than wildcards, as `build/*` is and `/*` is not."""
        return bool(self.line.strip("!*/"))


def parse(
    lines: Iterable[str], folder: str = "", ignores_case: bool = False, file: str = ""
) -> list[Pattern]:
    """`folder` is where the patterns apply: empty, or a relative path that ends in a slash."""
    patterns, flags = [], re.DOTALL | (re.IGNORECASE if ignores_case else 0)
    for line in lines:
        line = re.sub(r"(?<!\\)[ \t\xa0]+$", "", _composed(line))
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
    """Names reach the nodes byte for byte, whatever the locale is at either end."""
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
