"""Reads experiment files and the mappings on the command line, as people write them."""

from __future__ import annotations

import codecs
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from raylite._options import show
from raylite.rllib._notices import import_extra

# YAML 1.1, which PyYAML follows, takes 1e-3 for text and 010 for eight. Version 1.2 does not.
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_LEADING_ZEROS = re.compile(r"[-+]?0\d+$")
# What word processors and web pages put in place of spaces and minus signs.
_LOOKALIKES = {0xA0: " ", 0x202F: " ", 0x2212: "-"}


def read_file(path: str) -> Any:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read the experiment file {path}: {error.strerror}.") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    return parse(text, path)


def parse_mapping(text: str, flag: str) -> dict[str, Any]:
    value = parse(text, flag)
    if not isinstance(value, dict):
        raise ValueError(
            f"""{flag} takes a mapping, as in {flag}='{{"name": 1}}', not {show(text)}."""
        )
    return value


def parse(text: str, source: str) -> Any:
    with suppress(json.JSONDecodeError):  # JSON may be indented with tabs, and YAML may not.
        return json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, source))
    yaml = import_extra("yaml", "Reading YAML", "rllib")
    text = text.translate(_LOOKALIKES).rstrip("\x1a")
    text = re.sub(r"[ \t]+(?=\r?$)", "", text, flags=re.MULTILINE)
    try:
        documents = [each for each in yaml.load_all(text, _loader()) if each is not None]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = source if mark is None else f"Line {mark.line + 1} of {source}"
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(problem) else ""
        raise ValueError(f"{where} is not valid YAML: {problem}.{hint}") from None
    if len(documents) > 1 and all(isinstance(each, dict) for each in documents):
        return _unique([pair for each in documents for pair in each.items()], source)
    return documents[0] if len(documents) == 1 else documents or None


def _unique(pairs: list[tuple[Any, Any]], source: str) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{source} gives {key!r} twice. Remove one.")
        mapping[key] = value
    return mapping


@cache
def _loader() -> Any:
    import yaml

    def mapping(loader: Any, node: Any) -> Any:
        names = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in names:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                names.add(key.value)
        return loader.construct_mapping(node, deep=True)

    def integer(loader: Any, node: Any) -> Any:
        is_padded = _LEADING_ZEROS.match(node.value)
        return int(node.value) if is_padded else loader.construct_yaml_int(node)

    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789."))
    loader.add_implicit_resolver("tag:yaml.org,2002:int", _LEADING_ZEROS, list("-+0"))
    loader.add_constructor("tag:yaml.org,2002:int", integer)
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    return loader
