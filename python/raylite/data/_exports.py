"""Dask's and Modin's DataFrames from a dataset's blocks, which stay in the store."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import pyarrow as pa

import raylite
from raylite.data import _tables


def to_dask(dataset: Any, meta: Any = None, verify_meta: bool = True) -> Any:
    """Also make raylite Dask's scheduler, unless one has been chosen."""
    from raylite.util.dask import ray_dask_get  # First, since it says how to get Dask.

    # isort: split
    import dask.dataframe

    if dask.config.get("scheduler", None) is None:
        dask.config.set(scheduler=ray_dask_get)
    blocks, schema = _blocks_and_schema(dataset)
    parts = [dask.delayed(_to_frame)(block, schema) for block in blocks]
    meta = _to_frame(_tables.NOTHING, schema) if meta is None else meta
    return dask.dataframe.from_delayed(parts, meta=meta, verify_meta=verify_meta)


def to_modin(dataset: Any) -> Any:
    partitions = modins_partitions("to_modin")
    blocks, schema = _blocks_and_schema(dataset)
    convert = raylite.remote(_to_frame)
    frames = [convert.remote(block, schema) for block in blocks]
    return partitions.from_partitions(frames, axis=0).reset_index(drop=True)


def modins_partitions(purpose: str) -> Any:
    """Return the module that converts between Modin's frames and refs."""
    engine = import_module("modin.config").Engine.get()
    if engine != "Ray" or import_module("ray").ObjectRef is not raylite.ObjectRef:
        raise RuntimeError(
            f"{purpose} shares partitions with Modin, so Modin must run on raylite too. Start the "
            "program with `raylite run`, and with MODIN_ENGINE=ray."
        )
    return import_module("modin.distributed.dataframe.pandas")


def _blocks_and_schema(dataset: Any) -> tuple[list[Any], pa.Schema]:
    dataset = dataset.materialize()
    schema = dataset.schema()
    blocks = dataset.to_arrow_refs() or [raylite.put(_tables.NOTHING)]
    return blocks, _tables.NOTHING.schema if schema is None else schema.base_schema


def _to_frame(block: Any, schema: pa.Schema) -> Any:
    """raylite's scheduler passes a block's value, and Dask's own ones its ref."""
    table = raylite.get(block) if isinstance(block, raylite.ObjectRef) else block
    return _tables.to_pandas(_tables.conform(table, schema))
