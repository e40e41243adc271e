"""Reads the files that people type, however their editor or shell has saved them."""

from __future__ import annotations

import codecs
import re


def read_lines(path: str) -> list[str]:
    with open(path, "rb") as file:
        data = file.read()
    text = data.decode(_encoding(data), "replace")
    # `cat` leaves a byte order mark in the middle, and `>>` in PowerShell leaves NULs there.
    return re.split("\r\n|\r|\n", text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a"))


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        data.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"
