"""Reads experiment files and the mappings on the command line."""

from __future__ import annotations

from typing import Any

from raylite._base import yaml_files
from raylite._base.validators import show


def read_file(path: str) -> Any:
    return parse(yaml_files.read(path, "experiment file"), path)


def parse_mapping(text: str, flag: str) -> dict[str, Any]:
    value = parse(text, flag)
    if not isinstance(value, dict):
        raise ValueError(
            f"""{flag} takes a mapping, as in {flag}='{{"name": 1}}', not {show(text)}."""
        )
    return value


def parse(data: bytes | str, source: str) -> Any:
    """Several documents that are all mappings count as one mapping."""
    documents = yaml_files.load(data, source, "rllib")
    if len(documents) > 1 and all(isinstance(each, dict) for each in documents):
        return yaml_files.unique((pair for each in documents for pair in each.items()), source)
    return documents[0] if len(documents) == 1 else documents or None
