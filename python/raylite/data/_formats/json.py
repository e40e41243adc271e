"""JSON: one object a line, an array of objects, or objects that are spread over lines.

Arrow parses each chunk of a file that it can. Python parses those that Arrow would round or, in
some versions, refuse: rows of over a megabyte, NaN, Infinity, and integers beyond a float's digits.
"""

from __future__ import annotations

import datetime
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raylite._base import validators
from raylite.data import _columns, _tables
from raylite.data._formats.options import refuse_unknown
from raylite.data._formats.text import check_encoding, decoding
from raylite.data.datasource._paths import naming
from raylite.data.datasource.file_based_datasource import File, FileBasedDatasource
from raylite.data.datasource.file_datasink import BlockBasedFileDatasink, refuse_objects

_CHUNK_CHARACTERS = 1 << 20
_OBJECT_START = re.compile(r"[^ \t\r\n,\[\]]")
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_WRITE_RULES: dict[str, Any] = {
    "orient": validators.refused("Each row is written as one object.", "records"),
    "lines": validators.flag,
    "force_ascii": validators.flag,
    "indent": validators.ignored("each row is written on one line", 0),
    "index": validators.ignored("a dataset has no index", False),
    "double_precision": validators.ignored("floats are written with all their digits"),
    "date_format": validators.refused("For numbers, cast the column to int64 first.", "iso"),
    "date_unit": validators.ignored("times are written with all their digits"),
    "default_handler": validators.refused("Convert the values with map() first."),
}


class JSONDatasource(FileBasedDatasource):
    def __init__(
        self, paths: Any, *, encoding: str, lines: bool, parse_options: Any = None, **options: Any
    ) -> None:
        super().__init__(paths, **options)
        kinds = pa.json.ParseOptions, type(None)
        validators.require("parse_options", parse_options, kinds, "a pyarrow.json.ParseOptions")
        self._encoding, self._has_lines = encoding, lines
        check_encoding(encoding)
        parse = parse_options or pa.json.ParseOptions()
        self._given = parse.explicit_schema or pa.schema([])
        self._on_other_keys = parse.unexpected_field_behavior
        self._schema = pa.schema([])  # Of what has been sampled. Every table has these columns.
        schema = self._schema
        for file, first in self._sample(lambda file: (file, next(self._read_file(file), None))):
            if first is not None:
                with naming("read", file.location):
                    schema = _tables.unify([schema, first.schema])
        self._schema = schema

    def _read_file(self, file: File) -> Iterator[pa.Table]:
        schema, lines_before = self._schema, 0
        with self._open(file) as stream, decoding(stream, self._encoding) as text:
            for chunk in _chunks(text, self._has_lines):
                table = None if "NaN" in chunk else self._parsed_by_arrow(chunk.encode(), schema)
                if table is None:
                    table = self._parsed_by_python(chunk, lines_before)
                schema = _tables.unify([schema, table.schema])
                lines_before += chunk.count("\n")
                yield _tables.conform(table, schema)

    def _parsed_by_arrow(self, data: bytes, known: pa.Schema) -> pa.Table | None:
        def parse(fields: list[pa.Field]) -> pa.Table:
            explicit = [*self._given, *(f for f in fields if f.name not in self._given.names)]
            return pa.json.read_json(
                pa.BufferReader(data),
                pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pa.json.ParseOptions(pa.schema(explicit), True, self._on_other_keys),
            )

        try:  # Arrow would take text that looks like a date for a time, and drop its zone.
            table = parse([field for field in known if field.type == pa.string()])
            inferred = [field for field in table.schema if field.name not in self._given.names]
            if (
                fields := [field.with_type(_textual(field.type)) for field in inferred]
            ) != inferred:
                table = parse(fields)
        except pa.ArrowInvalid:
            return None
        return None if any(_may_be_rounded(table[field.name]) for field in inferred) else table

    def _parsed_by_python(self, chunk: str, lines_before: int) -> pa.Table:
        rows = [row for row, _ in _objects(io.StringIO(), chunk, lines_before)]
        others = dict.fromkeys(key for row in rows for key in row if key not in self._given.names)
        if others and self._on_other_keys == "error":
            raise ValueError(f"explicit_schema lacks the keys {list(others)}.")
        columns = {f.name: _typed([row.get(f.name) for row in rows], f.type) for f in self._given}
        for name in others if self._on_other_keys == "infer" else ():
            columns[name] = _columns.from_values([row.get(name) for row in rows])
            if isinstance(columns[name].type, _columns.ObjectType):
                raise ValueError(
                    f"The column {name!r} has values of several types, or too large an integer. "
                    "Give it a type, such as a string, with "
                    "parse_options=pyarrow.json.ParseOptions(explicit_schema=...)."
                )
        return pa.table(columns)


class JSONDatasink(BlockBasedFileDatasink):
    def __init__(
        self, path: Any, *, get_args: Callable[[], dict[str, Any]], **options: Any
    ) -> None:
        super().__init__(path, file_format="json", **options)
        refuse_unknown("write_json", (args := get_args()), _WRITE_RULES)
        for name, value in args.items():
            _WRITE_RULES[name](name, value)
        self._has_lines, self._is_ascii = args.get("lines", True), args.get("force_ascii", True)

    def write_block_to_file(self, block: Any, file: Any) -> None:
        table = refuse_objects(block.to_arrow())
        for index, field in enumerate(table.schema):
            if pa.types.is_timestamp(field.type):  # Python's own times have no nanoseconds.
                times = table[index].cast(pa.timestamp(field.type.unit, field.type.tz and "UTC"))
                text = pc.replace_substring(times.cast(pa.string()), " ", "T")
                table = table.set_column(index, field.name, text)
            elif pa.types.is_time64(field.type):
                table = table.set_column(index, field.name, table[index].cast(pa.string()))
        encode = json.JSONEncoder(
            ensure_ascii=self._is_ascii, allow_nan=False, separators=(",", ":"), default=_plain
        ).encode

        def line(row: dict[str, Any]) -> str:
            try:
                return encode(row)
            except ValueError:  # It has NaN or an infinity, or else bytes that are no text.
                return encode({name: _finite(name, value) for name, value in row.items()})

        before, between, after = ("", "\n", "\n") if self._has_lines else ("[", ",\n", "]\n")
        step = len(table) * _CHUNK_CHARACTERS // (table.nbytes + 1) + 1
        for start in range(0, len(table), step):
            rows = _tables.to_rows(table.slice(start, step))
            file.write(((between if start else before) + between.join(map(line, rows))).encode())
        file.write(after.encode())


def _chunks(file: TextIO, has_lines: bool) -> Iterator[str]:
    """Yield texts that each hold some whole objects, with only white space between them."""
    text = file.read(_CHUNK_CHARACTERS)
    first_line = text.lstrip().partition("\n")[0].rstrip()
    if not first_line.startswith("{") or not (has_lines or first_line.endswith("}")):
        texts, size = [], 0
        for _, row in _objects(file, text, 0):
            texts.append(row)
            if (size := size + len(row)) >= _CHUNK_CHARACTERS:
                yield "\n".join(texts)
                texts, size = [], 0
        yield from ["\n".join(texts)] * bool(texts)
        return
    while text := text + file.readline():
        if not text.isspace():
            yield text
        text = file.read(_CHUNK_CHARACTERS)


def _objects(file: TextIO, text: str, lines_before: int) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each object in `text` and then in `file`, with its text. Arrow cannot read an array."""
    is_array, more = text.lstrip().startswith("["), " "
    while more:
        text += (more := file.read(max(_CHUNK_CHARACTERS, len(text))))
        end = 0
        while start := _OBJECT_START.search(text, end):
            try:
                if start[0] != "{":
                    raise json.JSONDecodeError("Expecting an object for a row", text, start.start())
                row, end = _DECODER.raw_decode(text, start.start())
            except json.JSONDecodeError as error:
                if more and (error.pos > len(text) - 16 or error.msg.startswith("Unterminated")):
                    break  # The rest of the object has not been read yet.
                raise ValueError(
                    f"{error.msg} in line {lines_before + error.lineno}, at "
                    f"{text[error.pos : error.pos + 30]!r}. It must hold JSON objects, in an "
                    "array or one after the other."
                ) from None
            yield row, text[start.start() : end]
        lines_before, text = lines_before + text.count("\n", 0, end), text[end:]
    if is_array and not text.rstrip().endswith("]"):
        raise ValueError("Its array is never closed, so the file may have been cut short.")


def _typed(values: list[Any], kind: pa.DataType) -> pa.Array:
    if pa.types.is_nested(kind):
        return pa.array(values).cast(kind)
    texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return pa.array(texts, pa.string()).cast(kind)


def _textual(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_textual(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_textual(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _may_be_rounded(values: pa.ChunkedArray) -> bool:
    """Arrow makes a float of an integer that is too large for int64, or that is among floats."""
    if pa.types.is_struct(values.type):
        return any(map(_may_be_rounded, values.flatten()))
    if pa.types.is_list(values.type):
        return _may_be_rounded(pc.list_flatten(values))
    return bool(
        pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53
    )


def _plain(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return value.decode() if isinstance(value, bytes) else str(value)  # A decimal or a UUID.


def _finite(name: str, value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(name, item) for key, item in value.items()}
    if isinstance(value, (list, tuple, np.ndarray)):
        return [_finite(name, item) for item in value]
    if isinstance(value, bytes) and value.decode(errors="replace").encode() != value:
        raise ValueError(f"The column {name!r} has bytes that are no text. Write Parquet instead.")
    return None if isinstance(value, (float, np.floating)) and not math.isfinite(value) else value
