"""Turns the paths that users give into locations, and lists the files under them."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from raylite._base.validators import require
from raylite._training.location import Location, checked_path, redacted

T = TypeVar("T")
R = TypeVar("R")

_DRIVER_SCHEME = "local://"
_STORE_THREADS = 32
_URI = re.compile(r"(?P<start>\w+://[^/]*/)(?P<path>[^?]+)(?P<query>.*)", re.DOTALL)
# What Hadoop, Spark and Dask leave beside their data, at any depth.
_MARKER = re.compile(r"_(SUCCESS|temporary|(common_)?metadata|(started|committed)_\w+)")


def as_list(paths: Any) -> list[str]:
    given = paths if isinstance(paths, (list, tuple)) else [paths]
    if not given:
        raise ValueError("paths is empty. Name at least one file or folder.")
    for path in given:
        require("A path", path, (str, os.PathLike), "a string or a pathlib.Path")
    if "" in given:
        raise ValueError("A path is an empty string. Name a file or a folder.")
    return [os.fspath(path) for path in given]


def is_on_driver(paths: list[str]) -> bool:
    return any(path.startswith(_DRIVER_SCHEME) for path in paths)


def locate(paths: list[str], filesystem: Any = None) -> Iterator[Location]:
    """Paths in one store share a file system, since opening one can take a request."""
    fsspec = sys.modules.get("fsspec")
    if fsspec is not None and isinstance(filesystem, fsspec.AbstractFileSystem):
        filesystem = _wrapped(filesystem)
    if filesystem is not None:
        require("filesystem", filesystem, (pa.fs.FileSystem,), "one of pyarrow.fs or of fsspec")
    stores: dict[tuple[str, str], tuple[Location, str]] = {}
    for text in (path.removeprefix(_DRIVER_SCHEME) for path in paths):
        if filesystem is None and text.startswith(("http://", "https://")):
            yield Location(text, _web())
        elif isinstance(getattr(filesystem, "handler", None), pa.fs.FSSpecHandler):
            yield Location(filesystem.handler.fs._strip_protocol(text), filesystem)
        elif filesystem is not None:
            if "://" in text:
                text = redacted(text).partition("://")[2].partition("?")[0]
                text = re.sub("^[^/]*@", "", text)
            yield Location.parse("path", text, filesystem)
        elif not (uri := _URI.fullmatch(checked_path("path", text))):
            yield Location.parse("path", text)
        else:
            key, inside = (uri["start"], uri["query"]), unquote(uri["path"]).rstrip("/")
            if key not in stores:  # The name "x" stands in for a path that may lack its encoding.
                probe = Location.parse("path", "x".join(key))
                stores[key] = probe, probe.path[:-1]
            probe, base = stores[key]
            yield probe.at((base + inside).rstrip("/"))


def shown(location: Location) -> str:
    return redacted(str(location))


@contextmanager
def naming(verb: str, location: Location) -> Iterator[None]:
    """Put the path, without its credentials, in any error."""
    try:
        yield
    except Exception as error:
        what, cause = f"Could not {verb} {shown(location)}", str(error)
        is_private = shown(location) != str(location)
        if is_private:  # A library's error may quote the URL, with its own encoding.
            cause = re.sub(r"\w+://[^\s'\"]+", lambda url: redacted(url[0]), cause)
        if isinstance(error, FileNotFoundError) and verb == "read":
            raise FileNotFoundError(
                f"{what}: it does not exist. Wildcards are not expanded, and on a cluster every "
                "node must reach the path, unless it starts with local://."
            ) from None
        if type(error).__module__ == "builtins" and isinstance(error, OSError):
            raise type(error)(f"{what}: {cause}") from (None if is_private else error)
        if is_private or type(error) is ValueError or isinstance(error, pa.ArrowException):
            raise ValueError(f"{what}: {cause}") from (None if is_private else error)
        vars(error).setdefault("__notes__", []).append(f"{what}.")  # Users may catch their class.
        raise


def each(function: Callable[[T], R], items: Sequence[T], location: Location) -> list[R]:
    """Map over files in the store of `location`, several at a time if it is remote."""
    if location.is_local or len(items) < 2:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_STORE_THREADS) as pool:
        return list(pool.map(function, items))


def files_under(root: Location, may_be_missing: bool) -> list[tuple[Location, int]]:
    """Return a file, or the files in a folder in the order of their paths, with their sizes."""
    filesystem = root.arrow_filesystem()
    with naming("read", root):
        info = filesystem.get_file_info(root.path)
        if info.is_file:
            return [(root, info.size or 0)]
        if info.type == pa.fs.FileType.NotFound:
            if may_be_missing:
                return []
            raise FileNotFoundError
        found = filesystem.get_file_info(pa.fs.FileSelector(root.path, recursive=True))
    start = len(root.path.strip("/"))
    return [
        (root.at(info.path), info.size or 0)
        for info in sorted(found, key=lambda info: info.path)
        if info.is_file and not _is_hidden(info.path.lstrip("/")[start:].strip("/").split("/"))
    ]


def _is_hidden(names: list[str]) -> bool:
    return any(
        (name.startswith("." if depth else ("_", ".")) or _MARKER.fullmatch(name))
        and not ("=" in name and depth < len(names) - 1)  # A partition's key may be any name.
        for depth, name in enumerate(names)
    )


def _web() -> Any:
    try:
        return _wrapped(importlib.import_module("fsspec.implementations.http").HTTPFileSystem())
    except ModuleNotFoundError:
        raise ImportError("Reading a URL needs fsspec. Run: pip install 'fsspec[http]'") from None


def _wrapped(filesystem: Any) -> Any:
    return pa.fs.PyFileSystem(pa.fs.FSSpecHandler(filesystem))
