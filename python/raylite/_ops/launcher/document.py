"""A YAML file as values that know their lines. Mistakes are collected and reported together."""

from __future__ import annotations

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from raylite._base import yaml_files
from raylite._base.validators import show, suggest

_MERGE = "tag:yaml.org,2002:merge"
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAX_DEPTH = 8  # An anchor can make a list or a mapping hold itself.


class Document:
    def __init__(self, path: str) -> None:
        self.path = path
        self._mistakes: dict[tuple[int, str], None] = {}
        self._warnings: dict[str, int] = {}
        nodes = yaml_files.compose(yaml_files.read(path, "cluster's file"), path, "launcher")
        roots = [Value(self, "the file", node) for node in nodes]
        if not (roots := [root for root in roots if not root.is_empty]):
            raise ValueError(f"{path} is empty. It needs at least `provider`, with `head_ip`.")
        for other in roots[1:]:
            other.mistake("A second document starts here. Give each cluster a file of its own.")
        self.root = roots[0]

    def mistake(self, line: int, text: str) -> None:
        self._mistakes[line, text] = None

    def warn(self, line: int, text: str) -> None:
        self._warnings.setdefault(text, line)

    def finish(self) -> list[str]:
        """Raise all the mistakes at once, or else return the warnings."""
        if count := len(self._mistakes):
            found = sorted(self._mistakes, key=lambda mistake: mistake[0])
            title = f"{self.path} has {count} mistake{'s' * (count > 1)}, so nothing was done."
            lines = [f"  Line {line}: {text}" for line, text in found]
            raise ValueError("\n".join([title, *lines]))
        ordered = sorted(self._warnings.items(), key=lambda warning: warning[1])
        return [f"Line {line} of {self.path}: {text}" for text, line in ordered]


class Value:
    """A part of the file, which may be absent. A part of the wrong kind reads as absent."""

    def __init__(self, document: Document, name: str, node: Any, line: int = 1) -> None:
        self.name = name
        self.line = line if node is None else node.start_mark.line + 1
        self.is_given = node is not None
        self._document = document
        self._node = node

    @property
    def is_empty(self) -> bool:
        node = self._node
        return node is None or not node.value or node.tag.endswith(":null")

    @property
    def is_mapping(self) -> bool:
        return self.is_given and bool(self._node.id == "mapping")

    def mistake(self, text: str) -> None:
        self._document.mistake(self.line, text)

    def warn(self, text: str) -> None:
        self._document.warn(self.line, text)

    def _is(self, kind: str, expected: str) -> bool:
        if self.is_empty:
            return False
        if self._node.id != kind:
            found = {"mapping": "a mapping", "sequence": "a list"}.get(self._node.id)
            found = found or show(self._node.value)
            hint = " Put it in quotes if it holds `: `." * (self.is_mapping and kind == "scalar")
            self.mistake(f"{self.name} must be {expected}, not {found}.{hint}")
        return bool(self._node.id == kind)

    def text(self, expected: str = "text") -> str:
        """Return the text as written: YAML would make a number of 10.10, and False of `no`."""
        if not self._is("scalar", expected):
            return ""
        if "\0" in self._node.value:
            self.mistake(f"{self.name} holds a NUL character. Remove it.")
            return ""
        return str(self._node.value).strip()

    def matching(self, pattern: str, expected: str) -> str:
        if (text := self.text(expected)) and not re.fullmatch(pattern, text, re.ASCII):
            self.mistake(f"{self.name} must be {expected}, not {show(text)}.")
            return ""
        return text

    def count(self, expected: str = "a whole number, such as 2") -> int | None:
        text = self.matching(r"\+?\d{1,9}(\.0*)?", expected)
        return int(float(text)) if text else None

    def flag(self) -> bool:
        pattern = f"(?i:{'|'.join(_FLAGS)})"
        return _FLAGS.get(self.matching(pattern, "true or false").lower(), False)

    def items(self, depth: int = 0) -> list[Value]:
        """One value stands for a list of one, and inner lists, as anchors make, are flattened."""
        if self.is_empty:
            return []
        if self._node.id == "scalar" or (depth and self.is_mapping):
            return [self]
        if depth > _MAX_DEPTH:
            self.mistake(f"{self.name} holds itself. Remove the alias.")
            return []
        if not self._is("sequence", "a list, with `- ` before each item"):
            return []
        name = self.name if depth else f"An item of {self.name}"
        inner = [Value(self._document, name, node) for node in self._node.value]
        return [item for value in inner for item in value.items(depth + 1)]

    def pairs(self, depth: int = 0) -> dict[str, Value]:
        """Return a mapping's values by key. Each value takes the line number of its key."""
        if depth > _MAX_DEPTH:
            self.mistake(f"{self.name} holds itself. Remove the alias.")
            return {}
        if not self._is("mapping", "a mapping, with indented lines such as `key: value`"):
            return {}
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, node in self._node.value:
            key = Value(self._document, f"A key of {self.name}", key_node)
            if key_node.tag == _MERGE:
                for source in node.value if node.id == "sequence" else [node]:
                    merged = Value(self._document, self.name, source).pairs(depth + 1) | merged
            elif (name := key.text()) in own:
                key.mistake(f"{name} is given twice, here and on line {own[name].line}. Keep one.")
            else:
                own[name] = Value(self._document, name, node)
                own[name].line = key.line
        return merged | own

    def section(self, known: Collection[str], places: dict[str, str]) -> dict[str, Value]:
        """Return a value for each known key. `places` says where keys that are misplaced belong."""
        found = self.pairs()
        for name, value in list(found.items()):
            if name in known or name.startswith("x-"):  # Keys with x- hold anchors.
                continue
            if name in places:
                hint = f"It belongs {places[name]}: check its indent."
            else:
                hint = suggest(name, known)
                # The value is checked under the nearest key, which is then not reported as missing.
                for meant in get_close_matches(name, sorted(known), n=1):
                    found.setdefault(meant, value)
            value.mistake(f"{show(name)} is no key of {self.name}. {hint}")
        return {key: found.get(key) or Value(self._document, key, None, self.line) for key in known}
