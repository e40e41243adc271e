"""Text files, a row for each line, and binary files, a row for each file."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import pyarrow as pa

from raylite.data.datasource.file_based_datasource import FileBasedDatasource

_CHUNK_CHARACTERS = 1 << 20


class TextDatasource(FileBasedDatasource):
    def __init__(
        self, paths: Any, *, encoding: str, drop_empty_lines: bool, **options: Any
    ) -> None:
        check_encoding(encoding)
        super().__init__(paths, **options)
        self._encoding, self._drops_empty_lines = encoding, drop_empty_lines

    def _read_stream(self, f: Any, path: str) -> Iterator[pa.Table]:
        with decoding(f, self._encoding) as file:
            while text := file.read(min(self._chunk_bytes, _CHUNK_CHARACTERS)):
                lines = (text + file.readline()).removesuffix("\n").split("\n")
                kept = list(filter(str.strip, lines)) if self._drops_empty_lines else lines
                yield pa.table({"text": pa.array(kept, pa.string())})


class BinaryDatasource(FileBasedDatasource):
    def _read_stream(self, f: Any, path: str) -> Iterator[pa.Table]:
        data = f.read()
        kind = pa.binary() if len(data) < 1 << 30 else pa.large_binary()
        yield pa.table({"bytes": pa.array([data], kind)})

    def _rows_per_file(self) -> int:
        return 1


def check_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ValueError(f"There is no encoding {encoding!r}. Try 'utf-8' or 'cp1252'.") from None


@contextmanager
def decoding(stream: Any, encoding: str) -> Iterator[TextIO]:
    """Yield a stream's text, without a byte order mark and with each line ending in "\\n"."""
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    try:
        with io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding) as text:
            yield text
    except UnicodeError as error:
        raise ValueError(
            f"It is not {encoding}: {error}. Name its encoding, such as encoding='utf-16' or "
            "encoding='cp1252'."
        ) from None
