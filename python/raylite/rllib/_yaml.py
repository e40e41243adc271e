"""Reads experiment files and the mappings on the command line, as people write them."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from raylite._base.extras import import_extra
from raylite._base.validators import show
from raylite._base.yaml_files import describe_error, loader_class, read_text, tidy


def read_file(path: str) -> Any:
    return parse(read_text(path, "experiment file"), path)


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
    try:
        documents = [each for each in yaml.load_all(tidy(text), loader_class()) if each is not None]
    except yaml.YAMLError as error:
        raise ValueError(describe_error(error, source)) from None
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
