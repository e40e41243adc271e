"""The one YAML loader, for cluster files, `raylite job submit --runtime-env` and RLlib.

PyYAML and json get a file's bytes, and decode them themselves. The loader refuses what PyYAML would
misread in silence: a key that is given twice, and the look-alikes of spaces, quotes and minus signs
that come with text pasted from a web page or a word processor.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from raylite._base.extras import import_extra
from raylite._base.text_files import hidden_problem, name_of

# YAML 1.1, which PyYAML follows, takes 1e-3 for text and 010 for eight. Version 1.2 does not.
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_LEADING_ZEROS = re.compile(r"[-+]?0\d+$")
# A minus sign, a curly quote that opens a word, or a dash in place of the `-` of an item or a flag.
_LOOKALIKE = re.compile(r"\u2212|(?<![^\s=])([\u2018-\u201f]|[\u2013\u2014](?=\S))|^[\u2013\u2014]")
_REMEDIES = {  # By the character at which PyYAML stopped.
    "\t": "Use spaces, not tabs.",
    "`": "Remove the ``` lines, or quote a value that starts with one.",
}


def read(path: str, kind: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read the {kind} {path}: {error.strerror}.") from None


def load(data: bytes | str, source: str, extra: str) -> list[Any]:
    """Return the documents that are not empty. JSON needs no PyYAML, and may be indented with tabs.

    Args:
        source: What messages call the data, such as its path.
        extra: The extra of raylite to recommend if PyYAML is missing.
    """
    with suppress(json.JSONDecodeError, UnicodeDecodeError):
        return [json.loads(data, object_pairs_hook=lambda pairs: unique(pairs, source))]
    return [each for each in _parse("load_all", data, source, extra) if each is not None]


def compose(data: bytes, source: str, extra: str) -> list[Any]:
    """Return each document as PyYAML's nodes, which know their lines and their exact text."""
    return _parse("compose_all", data, source, extra)


def unique(pairs: Iterable[tuple[Any, Any]], source: str) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{source} gives {key!r} twice. Remove one.")
        mapping[key] = value
    return mapping


def _parse(function: str, data: bytes | str, source: str, extra: str) -> list[Any]:
    yaml = import_extra("yaml", "Reading YAML", extra)
    try:
        return list(getattr(yaml, function)(data, _loader_class()))
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode" and error.character:
            problem = f"{source} {hidden_problem(chr(error.character))}."
        else:  # UTF-16 with no byte order mark decodes as UTF-8, to text with NULs in it.
            problem = f"{source} is not UTF-8, but perhaps UTF-16 or Latin-1. Save it as UTF-8."
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        if error.note:
            problem = f"Line {mark.line + 1} of {source} {error.note}."
        else:
            start = (error.context_mark or mark).line + 1
            remedy = _REMEDIES.get(mark.buffer[mark.pointer]) or (
                f"Check the quotes, brackets and indents from line {start} on, and quote a value "
                "that holds `: ` or starts with *."
            )
            problem = (
                f"Line {mark.line + 1} of {source} is not valid YAML: {error.problem}. {remedy}"
            )
    raise ValueError(problem)


@cache
def _loader_class() -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        def fetch_more_tokens(self) -> None:
            """Check each token as it is scanned, before a look-alike can confuse the parser."""
            super().fetch_more_tokens()
            token = self.tokens[-1]
            mark = token.start_mark
            text = mark.buffer[mark.pointer : token.end_mark.pointer]
            for line in text.split("\n"):
                if problem := hidden_problem(line, "\t\r"):
                    problem += '. To keep it, write an escape in double quotes, as in "\\u00a0"'
                elif getattr(token, "plain", False):
                    problem = _lookalike_problem(line)
                if problem:
                    raise yaml.MarkedYAMLError(problem_mark=mark, note=problem)
                mark = yaml.Mark("", 0, mark.line + 1, 0, None, 0)

        def construct_unique_map(self, node: Any) -> Any:
            names = set()
            for key, _ in node.value:
                if isinstance(key.value, str) and key.value != "<<":
                    if key.value in names:
                        problem = f"gives {key.value!r} a second time. Remove one"
                        raise yaml.MarkedYAMLError(problem_mark=key.start_mark, note=problem)
                    names.add(key.value)
            return self.construct_mapping(node, deep=True)

        def construct_decimal_int(self, node: Any) -> Any:
            is_padded = _LEADING_ZEROS.match(node.value)
            return int(node.value) if is_padded else self.construct_yaml_int(node)

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789."))
    Loader.add_implicit_resolver("tag:yaml.org,2002:int", _LEADING_ZEROS, list("-+0"))
    Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_decimal_int)
    Loader.add_constructor("tag:yaml.org,2002:map", Loader.construct_unique_map)
    return Loader


def _lookalike_problem(unquoted: str) -> str | None:
    if found := _LOOKALIKE.search(unquoted.strip()):
        return (
            f"has {name_of(found[0])}, which is no quote or hyphen to YAML or to a shell. Type the "
            "plain character, or put the value in plain quotes to keep it"
        )
    return None
