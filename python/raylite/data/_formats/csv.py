"""CSV. A column's type is chosen once, from the starts of some files, and then holds for all.

Numbers are converted here and not by Arrow's reader, which would turn 007 into 7, 0x1A into 26
and a 20-digit identifier into a float.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from raylite._base.validators import require, show
from raylite.data import _tables
from raylite.data._formats.options import refuse_unknown
from raylite.data.datasource.file_based_datasource import File, FileBasedDatasource
from raylite.data.datasource.file_datasink import BlockBasedFileDatasink, refuse_objects

Opener = Callable[[], Any]

_SMALL_BYTES = 256 << 10
_NUMBERS = pa.null(), pa.int64(), pa.float64()  # Each holds those before it.
_CODE = r"^([+-]?0[0-9xX]|\+[0-9]{7,}$)"  # Zeros in front, or a telephone number.
_SKIP = "If a title is above the header, pass read_options=pyarrow.csv.ReadOptions(skip_rows=1)."
_ENCODING = (
    "It is not {}. Name its encoding, such as 'utf-16' or 'cp1252', with "
    "read_options=pyarrow.csv.ReadOptions(encoding=...)."
)
_DELIMITER = "pass parse_options=pyarrow.csv.ParseOptions(delimiter={!r})"
_AS_TEXT = "convert_options=pyarrow.csv.ConvertOptions(column_types={{{!r}: 'string'}})"
_WRITE_OPTIONS = [name for name in dir(csv.WriteOptions) if name[0] != "_" and name != "validate"]


class CSVDatasource(FileBasedDatasource):
    def __init__(self, paths: Any, *, read: Any, parse: Any, convert: Any, **options: Any) -> None:
        super().__init__(paths, **options)
        self._read = _copy("read_options", read, csv.ReadOptions)
        self._parse = _copy("parse_options", parse, csv.ParseOptions)
        self._convert = _copy("convert_options", convert, csv.ConvertOptions)
        self._read.use_threads, self._parse.newlines_in_values = False, True
        self._has_parse_options = parse is not None
        self._types: dict[str, pa.DataType] = {}
        for types in self._sample(lambda file: self._types_at_start(self._opener(file))):
            for name, kind in types.items():
                self._types[name] = _holding_both(self._types.get(name, kind), kind)

    def _read_file(self, file: File) -> Iterator[pa.Table]:
        reopen = self._opener(file)
        if not (own := self._types_at_start(reopen)):
            return
        types = {name: own.get(name, kind) for name, kind in self._types.items()} | own
        types |= {name: kind for name, kind in self._types.items() if kind != pa.null()}
        given = self._convert.column_types
        ours = [name for name in own if types[name] in _NUMBERS and name not in given]
        rows_before, last = 0, None
        with self._reader(reopen, types | dict.fromkeys(ours, pa.string())) as reader:
            for batch in reader:
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                for name in ours:
                    columns[name] = self._converted(name, columns[name], types[name], rows_before)
                    types[name] = columns[name].type
                rows_before += len(batch)
                last = batch.columns[-1][-1] if len(batch) else last
                table = pa.Table.from_arrays(list(columns.values()), list(columns))
                yield _tables.conform(table, pa.schema(types))
        if not rows_before:
            yield pa.Table.from_batches([], pa.schema(types))
        elif str(last).endswith("\n") and not self._ends_in_quote(reopen):
            # Arrow takes the rest of the file for that value.
            raise ValueError(
                f"In row {rows_before} of the data, a quote is never closed. If quotes are plain "
                "text, pass parse_options=pyarrow.csv.ParseOptions(quote_char=False)."
            )

    def _opener(self, file: File) -> Opener:
        """A file is opened several times, so a small one is fetched only once."""
        with self._open(file) as stream:
            start = stream.read_buffer(_SMALL_BYTES)
        if start[:4].to_pybytes() == b"PAR1":
            raise ValueError("It is Parquet. Read it with read_parquet.")
        is_whole = len(start) < _SMALL_BYTES
        return lambda: pa.BufferReader(start) if is_whole else self._open(file)

    def _ends_in_quote(self, reopen: Opener) -> bool:
        end = b""
        with reopen() as stream:
            while piece := stream.read(1 << 20):
                end = piece.rstrip(b"\r\n\0")[-1:] or end
        return not self._parse.quote_char or end == self._parse.quote_char.encode()

    def _converted(self, name: str, texts: pa.Array, kind: pa.DataType, rows_before: int) -> Any:
        if kind not in _NUMBERS:
            return texts
        if (numbers := self._numbers(texts, kind)) is not None:
            return numbers
        if kind == pa.null():
            return texts
        good, bad = 0, len(texts)
        while bad - good > 1:
            middle = (good + bad) // 2
            is_good = self._numbers(texts[:middle], kind) is not None
            good, bad = (middle, bad) if is_good else (good, middle)
        raise ValueError(
            f"The column {name!r} has numbers at first, but row {rows_before + bad} of the data "
            f"has {show(texts[good].as_py())}. Pass {_AS_TEXT.format(name)}, or add the value to "
            "its null_values."
        )

    def _numbers(self, texts: pa.Array, least: pa.DataType) -> pa.Array | None:
        """Return `least` or a wider type of number, or None if that would change what is meant."""
        texts = _without(texts, self._convert.null_values)
        if texts.null_count == len(texts):
            return pa.nulls(len(texts), least)
        texts = pc.ascii_trim(texts, " \t")
        if self._convert.decimal_point != ".":
            if pc.any(pc.match_substring(texts, ".")).as_py():
                return None
            texts = pc.replace_substring(texts, self._convert.decimal_point, ".")
        # Few numbers start like a code, and the pattern is slow.
        starts = [pc.starts_with(texts, start) for start in ("0", "-0", "+")]
        if pc.match_substring_regex(texts.filter(reduce(pc.or_, starts)), _CODE).true_count:
            return None
        if least != pa.float64():
            with suppress(pa.ArrowInvalid):
                return texts.cast(pa.int64())
        try:
            floats = texts.cast(pa.float64())
        except pa.ArrowInvalid:
            return None
        if pc.max(pc.abs(floats)).as_py() >= 2**53:  # From here on, floats skip integers.
            whole = texts.filter(pc.match_substring_regex(texts, r"^[+-]?[0-9]{16,}$")).to_pylist()
            if least != pa.float64() and whole:
                return None
            if any(len(text) > 300 or float(text) != int(text) for text in whole):
                return None
        return floats

    def _types_at_start(self, reopen: Opener) -> dict[str, pa.DataType]:
        """Return the types that hold the file's first block, and check its header."""
        with reopen() as stream:
            start = stream.read(_SMALL_BYTES)
        if not start.removeprefix(b"\xef\xbb\xbf").strip():
            return {}
        if b"\0" in start[:4] and "utf8" in self._read.encoding.lower().replace("-", ""):
            raise ValueError(_ENCODING.format("UTF-8"))
        with self._reader(reopen, {}) as reader:
            inferred = reader.schema
        self._check_header(inferred)
        types = dict(zip(inferred.names, inferred.types, strict=True))
        if all(self._types.get(name, pa.null()) != pa.null() for name in types):
            return types  # Those that were sampled hold.
        with self._reader(reopen, dict.fromkeys(types, pa.string())) as reader:
            batch: Any = next(reader, None)
        for name in (name for name in types if batch and name not in self._convert.column_types):
            texts = batch[name]
            if types[name] in _NUMBERS:
                numbers = self._numbers(texts, pa.null())
                types[name] = pa.string() if numbers is None else numbers.type
            elif types[name] == pa.binary() and self._convert.check_utf8:
                raise ValueError(_ENCODING.format(self._read.encoding))
            elif types[name] == pa.string() and self._parse.delimiter != ",":
                _check_decimal_point(
                    name, _without(texts, self._convert.null_values), self._convert
                )
        return types

    def _check_header(self, schema: pa.Schema) -> None:
        names = schema.names
        if len(names) == 1 and not self._has_parse_options and (other := _delimiter_in(names[0])):
            raise ValueError(
                f"Its header {show(names[0])} has no comma. To split it, {_DELIMITER.format(other)}"
                ". If it is one column, pass parse_options with the delimiter ','."
            )
        twice = [name for name, count in Counter(names).items() if count > 1]
        if twice or (len(names) > 1 and not names[-1] and schema.types[-1] != pa.null()):
            raise ValueError(
                f"Its header {show(names)} has empty or repeated names. {_SKIP} To name the "
                "columns yourself, add column_names=[...] there."
            )

    @contextmanager
    def _reader(self, reopen: Opener, types: dict[str, pa.DataType]) -> Iterator[Any]:
        convert = copy.copy(self._convert)
        convert.column_types = types | self._convert.column_types
        try:
            with reopen() as stream:
                yield csv.open_csv(stream, self._read, self._parse, convert)
        except UnicodeError:
            raise ValueError(_ENCODING.format(self._read.encoding)) from None
        except pa.ArrowInvalid as error:
            raise ValueError(f"{str(error).rstrip('.')}. {self._remedy(str(error))}") from None

    def _remedy(self, message: str) -> str:
        if "UTF8" in message or "\ufffd" in message:
            return _ENCODING.format(self._read.encoding)
        if "straddl" in message or "cannot infer number of columns" in message:
            return (
                "A quote is never closed, or a row is longer than "
                f"pyarrow.csv.ReadOptions(block_size={self._read.block_size}), in read_options."
            )
        if "conversion error" in message:
            return f"To read it as text, pass {_AS_TEXT.format('name')}."
        if not (counts := re.search(r"Expected (\d+) columns, got \d+: (.*)", message)):
            return ""
        other = _delimiter_in(counts[2].replace(self._parse.delimiter, ""))
        return (
            f"If that is the delimiter, {_DELIMITER.format(other)}. " * bool(other)
            + f"{_SKIP} To skip bad rows, give ParseOptions an invalid_row_handler."
        )


class CSVDatasink(BlockBasedFileDatasink):
    def __init__(
        self, path: Any, *, get_args: Callable[[], dict[str, Any]], **options: Any
    ) -> None:
        super().__init__(path, file_format="csv", **options)
        self._get_args = get_args
        self._write_options()

    def write_block_to_file(self, block: Any, file: Any) -> None:
        table = refuse_objects(block.to_arrow())
        for field in table.schema:
            if pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType):
                raise ValueError(
                    f"CSV cannot hold the column {field.name!r}, a {field.type}. Drop it, or write "
                    "Parquet or JSON."
                )
        options = self._write_options()
        if table.num_columns == 1 and table[0].null_count and options.quoting_style != "none":
            # A null would be an empty line, which readers skip.
            table = table.set_column(0, table.column_names[0], table[0].cast("str").fill_null(""))
        csv.write_csv(table, file, options)

    def _write_options(self) -> Any:
        args = plain_write_args(self._get_args())
        refuse_unknown("write_csv", args, [*_WRITE_OPTIONS, "write_options"])
        return csv.WriteOptions(**args)


def plain_write_args(args: dict[str, Any]) -> dict[str, Any]:
    """Replace `write_options`, which cannot be pickled, with its fields."""
    args = dict(args)
    if (options := args.pop("write_options", None)) is None:
        return args
    require("write_options", options, (csv.WriteOptions,), "a pyarrow.csv.WriteOptions")
    return {name: getattr(options, name) for name in _WRITE_OPTIONS} | args


def _copy(name: str, given: Any, kind: type) -> Any:
    require(name, given, (kind, type(None)), f"a pyarrow.csv.{kind.__name__}")
    return kind() if given is None else copy.copy(given)


def _holding_both(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    try:
        return _tables.unify([pa.schema({"x": kind}) for kind in (first, second)]).types[0]
    except ValueError:
        return pa.string()


def _without(texts: pa.Array, nulls: list[str]) -> pa.Array:
    is_null = pc.is_in(texts, _strings(nulls))
    return pc.if_else(is_null, pa.nulls(1, "str")[0], texts) if is_null.true_count else texts


def _strings(values: list[str]) -> pa.Array:
    """Do what `pa.array` does, which imports pandas if that is installed."""
    parts = [value.encode() for value in values]
    offsets = np.cumsum([0, *map(len, parts)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(parts), *map(pa.py_buffer, (offsets, b"".join(parts))))


def _delimiter_in(text: str) -> str | None:
    return max((mark for mark in ";\t|" if mark in text), key=text.count, default=None)


def _check_decimal_point(name: str, texts: pa.Array, convert: Any) -> None:
    commas = texts.filter(pc.match_substring(texts, ","))
    numbers = pc.match_substring_regex(texts, r"^ *[+-]?[0-9]+(,[0-9]+)? *$")
    if len(commas) and convert.decimal_point == "." and pc.all(numbers).as_py():
        raise ValueError(
            f"The column {name!r} has values like {commas[0].as_py()!r}. For numbers with a "
            "decimal comma, pass convert_options=pyarrow.csv.ConvertOptions(decimal_point=','). "
            f"For text, pass {_AS_TEXT.format(name)}."
        )
