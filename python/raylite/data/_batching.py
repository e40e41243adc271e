"""The ways to loop over rows, which a dataset and an iterator share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from raylite._base.extras import import_extra
from raylite._training import devices
from raylite.data import _tables
from raylite.data._compute import check_count
from raylite.data._task import Tables, rebatched

_T = TypeVar("_T")


class Repeatable(Generic[_T]):
    """Each loop over it runs the dataset anew."""

    def __init__(self, start: Callable[[], Iterator[_T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[_T]:
        return self._start()


class Batching(ABC):
    @abstractmethod
    def _tables(self, prefetches: bool = True) -> Iterator[pa.Table]: ...

    def _batches(self, cut: Callable[[Tables], Tables], prefetches: bool, drops: bool) -> Tables:
        """`drops` says that every batch must have exactly its size."""
        return cut(self._tables(prefetches))

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        return Repeatable(lambda: (r for table in self._tables() for r in _tables.iter_rows(table)))

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        _collate_fn: Callable[[Any], Any] | None = None,
    ) -> Iterable[Any]:
        """Loop over batches of `batch_size` rows, or over whole blocks if that is None.

        Unless `prefetch_batches` is 0, the next block is fetched while this one is in use.
        """
        batch_format = _tables.checked_format(batch_format)
        check_count("prefetch_batches", prefetch_batches, 0)
        size = None if batch_size is None else check_count("batch_size", batch_size)
        if local_shuffle_buffer_size is not None:
            check_count("local_shuffle_buffer_size", local_shuffle_buffer_size)
            if size is None:
                raise ValueError("local_shuffle_buffer_size needs a batch_size.")

        def cut(tables: Tables) -> Tables:
            tables = filter(len, tables)
            if local_shuffle_buffer_size:
                tables = _shuffled(tables, local_shuffle_buffer_size, local_shuffle_seed)
            tables = rebatched(tables, size) if size else tables
            return (each for each in tables if not (drop_last and size and len(each) < size))

        def batches() -> Iterator[Any]:
            for table in self._batches(cut, prefetch_batches > 0, bool(drop_last and size)):
                batch = _tables.to_batch(table, batch_format)
                yield _collate_fn(batch) if _collate_fn else batch

        return Repeatable(batches)

    def iter_torch_batches(
        self,
        *,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> Iterable[Any]:
        """Loop over dicts of tensors, or over what `collate_fn` makes of each NumPy batch.

        `dtypes` is one for all columns, or a dict. The "auto" device is the CPU, or a training
        worker's GPU. The other options are those of `iter_batches`.
        """
        torch = import_extra("torch", "iter_torch_batches", "torch")
        if collate_fn is not None and (dtypes is not None or device not in ("auto", None)):
            raise ValueError("With a collate_fn, set the dtypes and the device inside it.")
        device = devices.current if device == "auto" else device or "cpu"

        def collate(batch: Any) -> Any:
            if collate_fn is None:
                return _to_tensors(torch, dtypes, device, pin_memory, batch)
            return (
                collate_fn(batch) if device == "cpu" else devices.moved(collate_fn(batch), device)
            )

        batch_format = getattr(collate_fn, "_batch_format", "numpy")
        return self.iter_batches(**options, batch_format=batch_format, _collate_fn=collate)


def _shuffled(tables: Tables, rows: int, seed: int | None) -> Iterator[pa.Table]:
    """Keep at least `rows` rows to draw from, until the input ends."""
    random, kept = np.random.default_rng(seed), _tables.NOTHING
    for fresh in rebatched(tables, max(rows, 1024)):
        mixed = _tables.concat([kept, fresh])
        mixed = mixed.take(random.permutation(len(mixed)))
        kept = mixed.slice(0, rows)
        yield mixed.slice(len(kept))
    yield kept


def _to_tensors(
    torch: Any, dtypes: Any, device: Any, is_pinned: bool, batch: dict[str, Any]
) -> dict[str, Any]:
    tensors = {}
    for name, values in batch.items():
        try:
            # A copy, since a tensor is writable and a block is not.
            tensor = torch.from_numpy(np.stack(values) if values.dtype == object else values.copy())
        except (TypeError, ValueError):
            raise TypeError(
                f"The column {name!r} cannot be one tensor: it must hold numbers, or arrays of one "
                "shape. Drop it with drop_columns, or pass a collate_fn."
            ) from None
        dtype = dtypes.get(name) if isinstance(dtypes, dict) else dtypes
        tensor = tensor.pin_memory() if is_pinned else tensor
        tensors[name] = tensor.to(device=device, dtype=dtype, non_blocking=is_pinned)
    return tensors
