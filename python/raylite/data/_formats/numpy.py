"""NumPy's .npy files. The first axis counts the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from raylite.data import _columns, _tables
from raylite.data.datasource.file_based_datasource import FileBasedDatasource
from raylite.data.datasource.file_datasink import BlockBasedFileDatasink, refuse_objects

NO_PICKLES = "If you trust the files, use read_binary_files, and numpy.load in map()."


class NumpyDatasource(FileBasedDatasource):
    def _read_stream(self, f: Any, path: str) -> Iterator[pa.Table]:
        is_first = npy.read_magic(f) == (1, 0)
        header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_fortran, dtype = header(f)
        if dtype.hasobject:
            raise ValueError(f"It holds pickled objects, which could run any code. {NO_PICKLES}")
        rows, *row_shape = shape or (1,)
        row_bytes = dtype.itemsize * math.prod(row_shape)
        # In Fortran's order, each row is spread over the whole file.
        step = max(rows if is_fortran else self._chunk_bytes // (row_bytes + 1), 1)
        for start in range(0, rows or 1, step):
            count = min(step, rows - start)
            if len(data := f.read(count * row_bytes)) < count * row_bytes:
                raise ValueError(f"It ends before the last of its {rows} rows.")
            array = np.ndarray((count, *row_shape), dtype, data, order="F" if is_fortran else "C")
            yield _tables.from_batch({"data": array.astype(dtype.newbyteorder("="), copy=False)})


class NumpyDatasink(BlockBasedFileDatasink):
    def __init__(self, path: Any, *, column: str, **options: Any) -> None:
        super().__init__(path, file_format="npy", **options)
        self._column = column

    def write_block_to_file(self, block: Any, file: Any) -> None:
        column = refuse_objects(block.select([self._column]))[0]
        array = _columns.to_numpy(column)
        if array.dtype.hasobject:
            rows = [np.asarray(row) for row in array]
            if len({row.shape for row in rows}) > 1 or any(row.dtype.hasobject for row in rows):
                raise ValueError(
                    f"The column {self._column!r} has nulls, rows of several shapes or values that "
                    "NumPy would pickle. Write Parquet instead."
                )
            array = np.stack(rows)
        np.save(file, array, allow_pickle=False)
