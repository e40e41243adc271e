"""Columns whose values are in the names of folders, such as `year=2024/month=01`."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from raylite._base.validators import show
from raylite.data.datasource import _paths

HIVE_DEFAULT_PARTITION = "__HIVE_DEFAULT_PARTITION__"  # The name of a null.


class PartitionStyle(str, Enum):
    HIVE = "hive"
    DIRECTORY = "dir"


@dataclass
class Partitioning:
    """How to read values from a path. They are strings, unless `field_types` says otherwise."""

    style: PartitionStyle | str
    base_dir: str | None = None
    field_names: list[str] | None = None
    field_types: dict[str, type] | None = None
    filesystem: Any = None
    null_fallback: str | None = None

    def __post_init__(self) -> None:
        if self.style not in list(PartitionStyle):
            raise ValueError(f"style must be 'hive' or 'dir', not {show(self.style)}.")
        if self.style == PartitionStyle.DIRECTORY and not self.field_names:
            raise ValueError("The style 'dir' needs field_names, one for each level of folders.")
        for name, kind in (self.field_types or {}).items():
            if kind not in (int, float, str, bool):
                raise TypeError(f"The type of {name!r} must be int, float, str or bool: {kind}.")

    @cached_property
    def normalized_base_dir(self) -> str:
        if not self.base_dir:
            return ""
        (base,) = _paths.locate(_paths.as_list(self.base_dir), self.filesystem)
        return base.path.rstrip("/") + "/"


class PathPartitionParser:
    """Call it with a file's path to get that file's partition values."""

    def __init__(self, partitioning: Partitioning) -> None:
        self.scheme = partitioning

    @staticmethod
    def of(style: Any = PartitionStyle.HIVE, *args: Any, **options: Any) -> PathPartitionParser:
        """Take the arguments of `Partitioning`."""
        return PathPartitionParser(Partitioning(style, *args, **options))

    def __call__(self, path: str) -> dict[str, Any]:
        scheme, base = self.scheme, self.scheme.normalized_base_dir
        if not path.startswith(base):
            return {}
        folders = [name for name in posixpath.dirname(path[len(base) :]).split("/") if name]
        names = scheme.field_names or []
        if scheme.style == PartitionStyle.HIVE:
            pairs = [name.split("=") for name in folders if name.count("=") == 1]
            keys, texts = [unquote(k) for k, _ in pairs], [unquote(text) for _, text in pairs]
        else:
            keys, texts = names, folders
        if not texts and not scheme.field_types:
            return {}
        if len(keys) != len(texts) or (names and keys != names):
            raise ValueError(
                f"The folders {folders} do not match field_names={names}. Set base_dir to the "
                "folder above the partitions, and list the keys in order."
            )
        null = scheme.null_fallback or HIVE_DEFAULT_PARTITION
        values: dict[str, Any] = {
            key: None if text == null else text
            for key, text in zip(keys, texts, strict=True)
            if key is not None
        }
        for key, kind in (scheme.field_types or {}).items():
            if key not in values:
                raise ValueError(f"field_types has {key!r}, but the keys are {list(values)}.")
            values[key] = None if values[key] is None else _typed(key, values[key], kind)
        return values


class PathPartitionFilter:
    """Keeps the files whose partition values `filter_fn` accepts. The others are never opened."""

    def __init__(
        self, path_partition_parser: PathPartitionParser, filter_fn: Callable[[Any], bool]
    ) -> None:
        self.parser, self._filter_fn = path_partition_parser, filter_fn

    @staticmethod
    def of(filter_fn: Callable[[Any], bool], *args: Any, **options: Any) -> PathPartitionFilter:
        """After the function, take the arguments of `Partitioning`."""
        return PathPartitionFilter(PathPartitionParser.of(*args, **options), filter_fn)

    def __call__(self, paths: list[str]) -> list[str]:
        return [path for path in paths if self.apply(path)]

    def apply(self, path: str) -> bool:
        return self._filter_fn is None or self._filter_fn(self.parser(path))


def hive_folder(key: str, text: str | None) -> str:
    value = HIVE_DEFAULT_PARTITION if text is None else quote(text, safe="")
    return f"{quote(key, safe='')}={value}"


def _typed(key: str, text: str, kind: type) -> Any:
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        return kind(text)
    except (KeyError, ValueError):
        raise ValueError(
            f"The partition {key}={text} is no {kind.__name__}. Change field_types."
        ) from None
