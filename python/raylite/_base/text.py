"""Text for a terminal. Whatever comes from a cluster must pass through `safe` first."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
import time
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")


def safe(text: str, allowed: str = "") -> str:
    """Spell out the characters that a terminal would obey or hide, such as ESC as \\x1b."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in allowed else ascii(c)[1:-1] for c in text)


def safe_in_colour(piece: str) -> str:
    """Like `safe`, but let colours and the carriage returns of progress bars through."""
    parts = _COLOUR.split(piece)
    parts[::2] = [safe(part, "\n\r\t") for part in parts[::2]]
    return "".join(parts) + "\x1b[0m" * (len(parts) > 1)


def lines_of(text: str) -> list[str]:
    return [safe(line) for line in text.rstrip("\n").expandtabs().split("\n")]


def wrapped(text: str, margin: int = 0) -> list[str]:
    """Like `lines_of`, but no wider than the terminal, if there is one."""
    lines = lines_of(text)
    if not sys.stdout.isatty():
        return lines
    width = max(shutil.get_terminal_size().columns - margin - 1, 40)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return [part for line in lines for part in wrapper.wrap(line) or [""]]


def paragraph(text: str) -> list[str]:
    """Indent all lines but the first, so that a line cannot pose as the next entry of a list."""
    first, *rest = wrapped(text, 4)
    return [first, *indented(rest)]


def headline(message: str) -> str:
    """Return one line for a message. For a traceback, that includes the traceback's last line."""
    first, *rest = message.strip().split("\n")
    return f"{first} {rest[-1]}" if rest and first.endswith(":") else first


def clip(text: str, count: int) -> str:
    return text if len(text) <= count else f"{text[: count - 3]}..."


def indented(lines: Iterable[str], prefix: str = "  ") -> list[str]:
    return [f"{prefix}{line}".rstrip() for line in lines]


def table(rows: Iterable[Sequence[Any]], header: Sequence[str] | None = None) -> list[str]:
    cells = [[cell(value) for value in row] for row in rows]
    if cells and header:
        cells.insert(0, [title.upper() for title in header])
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(c + " " * (w - _width(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


def cell(value: Any) -> str:
    if value is None or value in ([], {}):
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{cell(k)}: {cell(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return ", ".join(map(cell, value))
    return safe(str(value).removesuffix(".0") if isinstance(value, float) else str(value))


def record(fields: Mapping[str, Any]) -> Iterator[str]:
    """A line for each field, and an indented block for one that has several lines."""
    for key, value in fields.items():
        if isinstance(value, Mapping) and any("\n" in str(each) for each in value.values()):
            yield from [f"{cell(key)}:", *indented(record(value))]
        elif isinstance(value, str) and "\n" in value:
            yield from [f"{cell(key)}:", *indented(lines_of(value))]
        else:
            yield f"{cell(key)}: {cell(value) or '-'}"


def sections(parts: Mapping[str, list[str]]) -> str:
    return "\n\n".join(
        "\n".join([title, *indented(lines or ["none"])]) for title, lines in parts.items()
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    if seconds >= 1:
        return f"{seconds:.{seconds < 10:d}f} s"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def ago(time_ms: float) -> str:
    return f"{duration(time.time() - time_ms / 1000)} ago"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in visible)
