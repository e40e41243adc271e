"""Reads requirements where they are submitted, and judges how widely an install can be reused.

Lines are only classified here, and pip or uv parses them. packaging is not used, because `pip` must
work with only raylite's base dependencies.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Literal

from raylite._base.text_files import read_lines
from raylite._protocol.runtime_env import VARIABLE_REFERENCE

WORKING_DIR_VARIABLE = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
Scope = Literal["machine", "session", "job"]

_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:(-r|-c)\s*|(--requirement|--constraint)[=\s]\s*)(\S.*)")
_NAME = r"[A-Za-z0-9][\w.-]*\s*(\[[^\]]*\])?\s*"
_PINNED = re.compile(_NAME + r"===?\s*[\w.!+-]+\s*(;.*|\s--hash.*)?")
_NAMED = re.compile(_NAME + r"([<>=!~;(].*)?")
_ARCHIVE = re.compile(r"\S*\.(whl|zip|tar|tgz|gz|bz2|xz)(\s|\[|;|$)")
_MOVING_OPTION = re.compile(
    r"(^|\s)(-[rce]|--requirement|--constraint|--editable|--upgrade|-U"
    r"|(-f\s*|--find-links[=\s]\s*)(?![\s/]|\w+://))"
)
_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


def flatten(where: str, given: str | list[str]) -> tuple[list[str], list[str]]:
    """Return the requirements and the constraints of a list or a file.

    Other nodes cannot see the files that `-r` and `-c` name, so their lines are taken in.
    """
    found: dict[bool, dict[str, None]] = {False: {}, True: {}}

    def add(lines: list[str], is_constraint: bool, parents: list[str]) -> None:
        for line in _statements(lines):
            include = _INCLUDE.fullmatch(line)
            if include is None or "${" in line or "://" in line:
                found[is_constraint][line] = None
                continue
            name = include[3].strip("'\"")
            path = os.path.join(os.path.dirname(parents[-1]) if parents else "", name)
            if os.path.isabs(name) and not os.path.exists(name):
                found[is_constraint][line] = None  # The nodes may have that file.
            else:
                read(path, (include[1] or include[2]).lstrip("-")[0] == "c", parents)

    def read(path: str, is_constraint: bool, parents: list[str]) -> None:
        path = os.path.abspath(os.path.expanduser(path))
        if path in parents:
            raise ValueError(f"{where}: {path} includes itself, through {parents[-1]}.")
        try:
            lines = read_lines(path, _COMMENT, allowed="\t")
        except OSError as error:
            remedy = f"{parents[-1]} names it." if parents else "Give a file, or a list of names."
            raise ValueError(
                f"{where}: cannot read the requirements file {path} ({error.strerror}). {remedy}"
            ) from None
        except ValueError as error:
            raise ValueError(f"{where}: {error}.") from None
        add(lines, is_constraint, [*parents, path])

    if isinstance(given, str):
        read(given, False, [])
    else:
        add([line for item in given for line in item.splitlines()], False, [])
    return list(found[False]), list(found[True])


def _statements(lines: list[str]) -> Iterator[str]:
    begun = ""
    for line in [*lines, ""]:
        line = _COMMENT.sub("", line).rstrip()
        if line.endswith("\\"):
            begun += line[:-1]
            continue
        if statement := (begun + line).strip():
            yield statement
        begun = ""


def scope(lines: list[str], options: list[str]) -> Scope:
    """Say how widely an install may be reused without the same words meaning something else."""
    settings = [" ".join(options), *(line for line in lines if line.startswith("-"))]
    wanted = [line for line in lines if not line.startswith("-")]
    if any(_MOVING_OPTION.search(each) or WORKING_DIR_VARIABLE in each for each in settings):
        return "job"
    if all(map(_PINNED.fullmatch, wanted)):
        return "machine"
    is_named = all(_NAMED.fullmatch(line) and not _ARCHIVE.match(line) for line in wanted)
    return "session" if is_named else "job"


def expand(text: str, variables: dict[str, str]) -> str:
    return VARIABLE_REFERENCE.sub(lambda match: variables.get(match[1], match[0]), text)


def redact(text: str) -> str:
    """Hide the passwords and tokens in URLs."""
    return _CREDENTIALS.sub("****@", text)
