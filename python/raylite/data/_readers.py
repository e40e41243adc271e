"""The functions that make a dataset from files or from a query.

Each imports its format when it is called, so that `import raylite.data` stays quick. All that read
files take these options besides their own: `filesystem`, `partition_filter`, `include_paths`,
`ignore_missing_paths`, `shuffle` and `arrow_open_stream_args`. All take those of `read_datasource`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from raylite._base.validators import flag, ignored, refused
from raylite.data._formats.options import TASK_OPTIONS, refuse_unknown, take
from raylite.data.datasource import Partitioning, _paths
from raylite.data.datasource.file_datasink import PACKED_EXTENSIONS
from raylite.data.read_api import read_datasource

if TYPE_CHECKING:
    from raylite.data.dataset import Dataset

_HIVE = Partitioning("hive")
_FILE_OPTIONS = "filesystem", "partition_filter", "include_paths", "ignore_missing_paths", "shuffle"
_PACKED = "", *(f".{extension}" for extension in PACKED_EXTENSIONS.values()), ".br"
_JSON_EXTENSIONS = [kind + end for kind in ("json", "jsonl", "ndjson") for end in _PACKED]
_NUMPY_EXTENSIONS = [f"npy{end}" for end in _PACKED]
_IMAGE_EXTENSIONS = "png", "jpg", "jpeg", "tif", "tiff", "bmp", "gif", "webp"
_PARQUET_RULES: dict[str, Any] = {
    "catalog": refused("Pass the table's path and a filesystem."),
    "include_row_hash": refused("Compute a key from each row's values with map().", False),
    "filter": refused("Call filter(expr=...) on the dataset, which skips row groups too."),
    "merge_schema": flag,  # Schemas are always merged.
    "batch_size": ignored("batches are sized by bytes"),
    "use_threads": ignored("each task uses one CPU", False),
}


def read_parquet(
    paths: Any,
    *,
    columns: list[str] | None = None,
    schema: Any = None,
    tensor_column_schema: dict[str, tuple[Any, tuple[int, ...]]] | None = None,
    partitioning: Partitioning | None = _HIVE,
    file_extensions: Sequence[str] | None = ("parquet",),
    skip_paths: Any = None,
    dataset_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Read Parquet files. Other keywords go to `pyarrow.parquet.ParquetFile`."""
    import pyarrow.parquet

    from raylite.data._formats.parquet import ParquetDatasource

    options |= dataset_kwargs or {}
    for name, value in take(options, _PARQUET_RULES).items():
        _PARQUET_RULES[name](name, value)
    if "dictionary_columns" in options:
        options["read_dictionary"] = options.pop("dictionary_columns")
    if skip_paths:
        places = _paths.locate(_paths.as_list(skip_paths), options.get("filesystem"))
        skipped, keep = {place.path for place in places}, options.get("partition_filter") or list
        options["partition_filter"] = lambda found: [p for p in keep(found) if p not in skipped]
    names = {*inspect.signature(pyarrow.parquet.ParquetFile).parameters} - {"source", "filesystem"}
    own = {"columns": columns, "schema": schema, "tensors": tensor_column_schema or {}}
    own["arrow_args"] = take(options, names)
    return _read(
        read_parquet, ParquetDatasource, paths, partitioning, file_extensions, options, own
    )


def read_csv(
    paths: Any,
    *,
    read_options: Any = None,
    parse_options: Any = None,
    convert_options: Any = None,
    partitioning: Partitioning | None = _HIVE,
    file_extensions: Sequence[str] | None = None,
    **options: Any,
) -> Dataset:
    """Read CSV files. The three kinds of options are those of `pyarrow.csv`."""
    from raylite.data._formats.csv import CSVDatasource

    own = {"read": read_options, "parse": parse_options, "convert": convert_options}
    return _read(read_csv, CSVDatasource, paths, partitioning, file_extensions, options, own)


def read_json(
    paths: Any,
    *,
    lines: bool = False,
    encoding: str = "utf-8",
    read_options: Any = None,
    parse_options: Any = None,
    partitioning: Partitioning | None = _HIVE,
    file_extensions: Sequence[str] | None = _JSON_EXTENSIONS,
    **options: Any,
) -> Dataset:
    """Read JSON objects as rows: one a line, in an array, or spread over lines."""
    from raylite.data._formats.json import JSONDatasource

    any_length = ignored("rows of any length are read", 1 << 20)
    any_length("read_options.block_size", getattr(read_options, "block_size", None))
    own = {"lines": lines, "encoding": encoding, "parse_options": parse_options}
    return _read(read_json, JSONDatasource, paths, partitioning, file_extensions, options, own)


def read_text(
    paths: Any,
    *,
    encoding: str = "utf-8",
    drop_empty_lines: bool = True,
    partitioning: Partitioning | None = None,
    file_extensions: Sequence[str] | None = None,
    **options: Any,
) -> Dataset:
    """Read each line as a row, in the column "text"."""
    from raylite.data._formats.text import TextDatasource

    own = {"encoding": encoding, "drop_empty_lines": drop_empty_lines}
    return _read(read_text, TextDatasource, paths, partitioning, file_extensions, options, own)


def read_binary_files(
    paths: Any,
    *,
    partitioning: Partitioning | None = None,
    file_extensions: Sequence[str] | None = None,
    **options: Any,
) -> Dataset:
    """Read each file as a row, in the column "bytes"."""
    from raylite.data._formats.text import BinaryDatasource as Source

    return _read(read_binary_files, Source, paths, partitioning, file_extensions, options, {})


def read_numpy(
    paths: Any,
    *,
    partitioning: Partitioning | None = None,
    file_extensions: Sequence[str] | None = _NUMPY_EXTENSIONS,
    allow_pickle: bool = False,
    **options: Any,
) -> Dataset:
    """Read .npy files into the column "data", with a row for each index of the first axis."""
    from raylite.data._formats.numpy import NO_PICKLES, NumpyDatasource

    refused(NO_PICKLES, False)("allow_pickle", allow_pickle)
    return _read(read_numpy, NumpyDatasource, paths, partitioning, file_extensions, options, {})


def read_images(
    paths: Any,
    *,
    size: tuple[int, int] | None = None,
    mode: str | None = None,
    partitioning: Partitioning | None = None,
    file_extensions: Sequence[str] | None = _IMAGE_EXTENSIONS,
    arrow_open_file_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Read each image as a row, in the column "image". `size` is (height, width)."""
    from raylite.data._formats.images import ImageDatasource

    options.setdefault("arrow_open_stream_args", arrow_open_file_args)
    own = {"size": size, "mode": mode}
    return _read(read_images, ImageDatasource, paths, partitioning, file_extensions, options, own)


def read_sql(
    sql: str,
    connection_factory: Callable[[], Any],
    *,
    sql_params: Any = None,
    shard_keys: list[str] | None = None,
    shard_hash_fn: str = "MD5",
    **options: Any,
) -> Dataset:
    """Read a query's rows: in one task, or in several that share out the hashes of `shard_keys`."""
    from raylite.data._formats.sql import SQLDatasource

    source = SQLDatasource(sql, connection_factory, sql_params, shard_keys, shard_hash_fn)
    return read_datasource(source, **options)


def _read(
    function: Callable[..., Any],
    source: Callable[..., Any],
    paths: Any,
    partitioning: Partitioning | None,
    extensions: Sequence[str] | None,
    options: dict[str, Any],
    own: dict[str, Any],
) -> Dataset:
    known = {*inspect.signature(function).parameters} - {"paths", "options"}
    known |= {*_FILE_OPTIONS, *TASK_OPTIONS, "arrow_open_stream_args"}
    refuse_unknown(function.__name__, options, known)
    own |= take(options, _FILE_OPTIONS)
    own["open_stream_args"] = options.pop("arrow_open_stream_args", None)
    datasource = source(paths, partitioning=partitioning, file_extensions=extensions, **own)
    return read_datasource(datasource, **options)
