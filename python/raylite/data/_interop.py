"""Datasets from those of Hugging Face, PyTorch, Dask and Modin. None of these is imported early."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

import raylite
from raylite.data import _tables
from raylite.data._exports import modins_partitions
from raylite.data.block import BlockMetadata
from raylite.data.dataset import Dataset, MaterializedDataset
from raylite.data.datasource.datasource import Datasource, ReadTask
from raylite.data.read_api import from_arrow, from_arrow_refs, from_pandas_refs, read_datasource
from raylite.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_COPIED_BYTES = 32 << 20
_STREAMED_ROWS = 1000
_TORCH_ROWS = 32  # Items are often images, so few are held at once.


class _Stream(Datasource):
    """What can only be read in order, by one task."""

    def __init__(
        self, name: str, read: Callable[[], Iterable[pa.Table]], is_repeatable: bool
    ) -> None:
        self._is_repeatable = is_repeatable
        self._name = name
        self._read = read

    def get_name(self) -> str:
        return self._name

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        return [ReadTask(self._read, BlockMetadata(None, None, None, None))]


def from_huggingface(
    dataset: Any,
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """Take the rows of one split, in its order, with whatever was selected, shuffled or mapped.

    A `datasets.Dataset` is copied to the store now. An `IterableDataset` is read later by one task,
    which is within any `concurrency`: its shards would give other rows after `take` or `skip`.
    """
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise TypeError(
            f"from_huggingface takes one split, and this has {list(dataset)}. Choose one, as in "
            f"from_huggingface(dataset[{next(iter(dataset), 'train')!r}])."
        )
    if not (datasets and isinstance(dataset, datasets.Dataset | datasets.IterableDataset)):
        raise TypeError(
            "from_huggingface takes a Dataset or an IterableDataset of the package `datasets`, not "
            f"{type(dataset).__name__}."
        )
    result: Dataset
    if isinstance(dataset, datasets.IterableDataset):
        read = partial(_tables_of, dataset.with_format("arrow"), _STREAMED_ROWS)
        result = read_datasource(_Stream("HuggingFace", read, False))
    elif dataset.format["type"] == "custom":  # Its rows exist only through `with_transform`.
        result = read_datasource(
            _Stream("HuggingFace", partial(_tables_of, dataset, _TORCH_ROWS), True)
        )
    else:
        shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        rows = max(1, _COPIED_BYTES * len(dataset.data) // max(1, dataset.data.nbytes))
        dataset = dataset.with_format("arrow", columns=shown)
        if len(dataset) <= rows:
            result = from_arrow(_plain(dataset[:]))
        else:
            result = from_arrow_refs([raylite.put(each) for each in _tables_of(dataset, rows)])
    count = override_num_blocks or parallelism
    return result if count == -1 else result.repartition(count)


def from_torch(dataset: Any, local_read: bool = False) -> Dataset:
    """Take each item of a PyTorch dataset as a row, in the column "item".

    One task reads them in order. With `local_read` it runs on this node, where the files may be.
    """
    if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
        raise TypeError(f"from_torch takes a torch.utils.data.Dataset, not {dataset!r}.")
    options: dict[str, Any] = {}
    if local_read:
        node_id = raylite.get_runtime_context().get_node_id()
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node_id, soft=False)
        options["num_cpus"] = 0  # A head often has none.
    source = _Stream("Torch", partial(_items_of, dataset), not isinstance(dataset, Iterable))
    return read_datasource(source, ray_remote_args=options)


def from_dask(df: Any) -> MaterializedDataset:
    """Compute a Dask DataFrame on raylite, and take each partition as a block."""
    from raylite.util.dask import ray_dask_get

    if not (
        hasattr(df, "__dask_graph__") and getattr(df, "ndim", 0) == 2 and hasattr(df, "dtypes")
    ):
        raise TypeError(
            f"from_dask takes a Dask DataFrame, not {type(df).__name__}. A Series has to_frame()."
        )
    df = df.optimize()
    return from_pandas_refs(ray_dask_get(df.__dask_graph__(), df.__dask_keys__(), ray_persist=True))


def from_modin(df: Any) -> MaterializedDataset:
    """Take each of a Modin DataFrame's partitions of rows as a block."""
    return from_pandas_refs(modins_partitions("from_modin").unwrap_partitions(df, axis=0))


def _tables_of(dataset: Any, rows: int) -> Iterator[pa.Table]:
    for batch in dataset.iter(rows):
        yield _plain(_tables.from_batch(batch))


def _plain(table: pa.Table) -> pa.Table:
    """Drop Hugging Face's own types of arrays for their lists, and join a shuffle's many chunks."""
    columns = [
        each.cast(each.type.storage_type)
        if type(each.type).__module__.startswith("datasets.")
        else each
        for each in table.columns
    ]
    return pa.table(columns, table.column_names).combine_chunks()


def _items_of(dataset: Any) -> Iterator[pa.Table]:
    is_indexed = hasattr(dataset, "__len__") and not isinstance(dataset, Iterable)
    items = map(dataset.__getitem__, range(len(dataset))) if is_indexed else iter(dataset)
    while batch := list(itertools.islice(items, _TORCH_ROWS)):
        yield _tables.from_batch({"item": batch})
