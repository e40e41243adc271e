"""Images, a row for each file, as arrays of (height, width) or (height, width, channels)."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raylite._base.extras import import_extra
from raylite._base.validators import show
from raylite.data import _tables
from raylite.data.datasource.file_based_datasource import File, FileBasedDatasource
from raylite.data.datasource.file_datasink import RowBasedFileDatasink, refuse_objects

# Pillow goes by a file's first bytes, and for some other formats it runs a program on the file.
_FORMATS = "PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP"


class ImageDatasource(FileBasedDatasource):
    def __init__(self, paths: Any, *, size: Any, mode: str | None, **options: Any) -> None:
        if size is not None and (np.shape(size) != (2,) or min(size) < 1):
            raise ValueError(f"size must be a positive (height, width), not {show(size)}.")
        if mode is not None and mode not in (modes := _pillow().MODES):
            raise ValueError(f"mode must be one of {modes}, not {show(mode)}.")
        super().__init__(paths, **options)
        self._size, self._mode = size and (size[1], size[0]), mode
        sizes = self._sample(self._decoded_bytes)
        self._mean_bytes = sum(sizes) // len(sizes)

    def _read_stream(self, f: Any, path: str) -> Iterator[pa.Table]:
        image = _opened(f)
        if self._size and image.size != self._size:
            image = image.resize(self._size, _pillow().Resampling.BILINEAR)
        if self._mode and image.mode != self._mode:
            image = image.convert(self._mode)
        yield _tables.from_batch({"image": np.asarray(image)[None]})

    def _decoded_bytes(self, file: File) -> int:
        with self._open(file) as stream:
            image = _opened(stream)
        width, height = self._size or image.size
        return int(width * height * _pillow().getmodebands(self._mode or image.mode))

    def _bytes_in_memory(self, file: File) -> int:
        return self._mean_bytes

    def _rows_per_file(self) -> int:
        return 1


class ImageDatasink(RowBasedFileDatasink):
    def __init__(self, path: Any, *, column: str, file_format: str, **options: Any) -> None:
        super().__init__(path, file_format=file_format, **options)
        self._column = column
        self._format = _pillow().registered_extensions().get(f".{file_format}".lower())
        if self._format not in _pillow().SAVE:
            raise ValueError(f"Pillow cannot write {show(file_format)}. Try 'png' or 'jpg'.")

    def write_block(self, block: Any, block_index: int, ctx: Any) -> None:
        images = refuse_objects(block.select([self._column]))
        super().write_block(block.for_block(images), block_index, ctx)

    def write_row_to_file(self, row: dict[str, Any], file: Any) -> None:
        pixels, buffer = np.asarray(row[self._column]), io.BytesIO()
        try:
            if pixels.ndim not in (2, 3):
                raise TypeError
            _pillow().fromarray(pixels).save(buffer, self._format)
        except (TypeError, OSError) as error:
            raise ValueError(
                f"The column {self._column!r} has {pixels.dtype} of shape {pixels.shape}, which "
                f"{self._format} cannot hold. Convert it to uint8 of (height, width, 3)."
            ) from error
        file.write(buffer.getvalue())


def _pillow() -> Any:
    return import_extra("PIL.Image", "Reading or writing images", "data")


def _opened(stream: Any) -> Any:
    try:
        return _pillow().open(io.BytesIO(stream.read()), formats=_FORMATS)
    except _pillow().UnidentifiedImageError:
        raise ValueError(f"It is in none of the formats {', '.join(_FORMATS)}.") from None
