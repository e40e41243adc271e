"""Base classes that tell `iter_torch_batches` which format a `collate_fn` takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

__all__ = ["ArrowBatchCollateFn", "CollateFn", "NumpyBatchCollateFn", "PandasBatchCollateFn"]


class CollateFn(ABC):
    @abstractmethod
    def __call__(self, batch: Any) -> Any: ...


class NumpyBatchCollateFn(CollateFn):
    _batch_format = "numpy"


class PandasBatchCollateFn(CollateFn):
    _batch_format = "pandas"


class ArrowBatchCollateFn(CollateFn):
    _batch_format = "pyarrow"
