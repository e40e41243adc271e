"""Reads the UTF-8 files that people type, and refuses text that is not what it seems to be.

No encoding is guessed and nothing is tidied. The parts of a file that carry meaning are checked
instead, since UTF-16 or a pasted no-break space would otherwise change that meaning in silence.
"""

from __future__ import annotations

import re
from typing import TextIO


def open_text(path: str) -> TextIO:
    """Bytes that are not UTF-8 become surrogates, which `hidden_problem` finds if they matter."""
    return open(path, encoding="utf-8-sig", errors="surrogateescape")


def read_lines(path: str, comment: re.Pattern[str], allowed: str = "") -> list[str]:
    """Return a file's lines without their comments, which may hold any bytes.

    Raises:
        ValueError: A line has a `hidden_problem`. The message lacks its last full stop.
    """
    with open_text(path) as file:
        lines = [comment.sub("", line.removesuffix("\n")) for line in file]
    for number, line in enumerate(lines, 1):
        if problem := hidden_problem(line, allowed):
            raise ValueError(f"line {number} of {path} {problem}")
    return lines


def hidden_problem(text: str, allowed: str = "") -> str | None:
    """Describe the first character that an editor would not show, as the rest of a sentence."""
    found = next((c for c in text if not c.isprintable() and c not in allowed), None)
    if found is None:
        return None
    if found == "\0" or "\udc80" <= found <= "\udcff":
        return "is not UTF-8, but perhaps UTF-16 or Latin-1. Save it as UTF-8"
    return f"has the invisible character {name_of(found)}. Remove it, or type a plain space"


def name_of(character: str) -> str:
    import unicodedata

    name = "TAB" if character == "\t" else unicodedata.name(character, "")
    return f"U+{ord(character):04X} {name}".rstrip()
