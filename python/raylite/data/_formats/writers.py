"""The methods of a dataset that write it to files or to a database.

All that write files take these options besides their own: `filesystem`, `mode`, `try_create_dir`,
`filename_provider`, `arrow_open_stream_args`, `ray_remote_args` and `concurrency`. All but
`write_images` also take `min_rows_per_file`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from raylite._base.validators import ignored, refused
from raylite.data._formats.options import refuse_unknown, take
from raylite.data.datasource.datasink import Datasink

_SINK_OPTIONS = "filesystem", "mode", "try_create_dir", "filename_provider", "min_rows_per_file"
_OTHER_OPTIONS = "arrow_open_stream_args", "num_rows_per_file", "ray_remote_args", "concurrency"

ArgsFunction = Callable[[], dict[str, Any]]


class Writers(ABC):
    @abstractmethod
    def write_datasink(
        self,
        datasink: Datasink[Any],
        *,
        ray_remote_args: dict[str, Any] | None = None,
        concurrency: int | None = None,
    ) -> None: ...

    def write_parquet(
        self,
        path: Any,
        *,
        partition_cols: list[str] | None = None,
        max_rows_per_file: int | None = None,
        min_bytes_per_file: int | None = None,
        arrow_parquet_args_fn: ArgsFunction | None = None,
        catalog: Any = None,
        **options: Any,
    ) -> None:
        """Write Parquet files to a folder. Other keywords go to `pyarrow.parquet.write_table`."""
        from raylite.data._formats.parquet import ParquetDatasink

        refused("Pass the table's path and a filesystem.")("catalog", catalog)
        ignored("min_rows_per_file makes files larger")("min_bytes_per_file", min_bytes_per_file)
        stream_args = options["arrow_open_stream_args"] = {
            **(options.get("arrow_open_stream_args") or {})
        }
        options |= take(stream_args, ["compression"])  # Parquet packs its pages, not the file.
        own = {"partition_cols": partition_cols, "max_rows_per_file": max_rows_per_file}
        get_args = _format_args(options, arrow_parquet_args_fn)
        self._write_files(ParquetDatasink, path, options, get_args=get_args, **own)

    def write_csv(
        self, path: Any, *, arrow_csv_args_fn: ArgsFunction | None = None, **options: Any
    ) -> None:
        """Write CSV files to a folder. Other keywords go to `pyarrow.csv.WriteOptions`."""
        from raylite.data._formats.csv import CSVDatasink, plain_write_args

        options = plain_write_args(options)
        get_args = _format_args(options, arrow_csv_args_fn)
        self._write_files(CSVDatasink, path, options, get_args=get_args)

    def write_json(
        self, path: Any, *, pandas_json_args_fn: ArgsFunction | None = None, **options: Any
    ) -> None:
        """Write an object for each row: one a line, or with `lines=False` in an array."""
        from raylite.data._formats.json import JSONDatasink

        get_args = _format_args(options, pandas_json_args_fn)
        self._write_files(JSONDatasink, path, options, get_args=get_args)

    def write_numpy(self, path: Any, *, column: str, **options: Any) -> None:
        """Write one column to .npy files in a folder."""
        from raylite.data._formats.numpy import NumpyDatasink

        refuse_unknown("write_numpy", options, _SINK_OPTIONS + _OTHER_OPTIONS)
        self._write_files(NumpyDatasink, path, options, column=column)

    def write_images(
        self, path: Any, column: str, file_format: str = "png", **options: Any
    ) -> None:
        """Write each array of one column to an image file in a folder."""
        from raylite.data._formats.images import ImageDatasink

        known = [name for name in _SINK_OPTIONS + _OTHER_OPTIONS if "rows_per_file" not in name]
        refuse_unknown("write_images", options, known)
        self._write_files(ImageDatasink, path, options, column=column, file_format=file_format)

    def write_sql(
        self,
        sql: str,
        connection_factory: Callable[[], Any],
        ray_remote_args: dict[str, Any] | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Run a statement for each row, with the row's values as its parameters.

        A task whose worker dies may have committed rows, so by default it is not run again.
        """
        from raylite.data._formats.sql import SQLDatasink

        self.write_datasink(
            SQLDatasink(sql, connection_factory),
            ray_remote_args={"max_retries": 0, **(ray_remote_args or {})},
            concurrency=concurrency,
        )

    def _write_files(
        self, sink: Callable[..., Datasink[Any]], path: Any, options: dict[str, Any], **own: Any
    ) -> None:
        own |= take(options, _SINK_OPTIONS)
        own["open_stream_args"] = options.pop("arrow_open_stream_args", None)
        if (rows := options.pop("num_rows_per_file", None)) is not None:  # Its earlier name.
            own["min_rows_per_file"] = rows
        self.write_datasink(sink(path, **own), **options)


def _format_args(options: dict[str, Any], more: ArgsFunction | None) -> ArgsFunction:
    """Take the format's own options. `more` exists for those that cannot be pickled."""
    args = take(options, options.keys() - {*_SINK_OPTIONS, *_OTHER_OPTIONS})
    return lambda: args | (more() if more else {})
