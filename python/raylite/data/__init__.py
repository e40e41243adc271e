"""Ray Data's interface: tables that stream through tasks and actors, computed by Arrow."""

import typing as _typing

from raylite._base.extras import import_extra as _import_extra

_import_extra("pyarrow", "raylite.data", "data")

from raylite.data._absent import absent as _absent
from raylite.data._compute import ActorPoolStrategy, TaskPoolStrategy
from raylite.data._interop import from_dask, from_huggingface, from_modin, from_torch
from raylite.data._readers import (
    read_binary_files,
    read_csv,
    read_images,
    read_json,
    read_numpy,
    read_parquet,
    read_sql,
    read_text,
)
from raylite.data.context import DataContext, DatasetContext, ExecutionOptions, ExecutionResources
from raylite.data.dataset import Dataset, Schema
from raylite.data.datasource import (
    BlockBasedFileDatasink,
    Datasink,
    Datasource,
    FileShuffleConfig,
    ReadTask,
    RowBasedFileDatasink,
    SaveMode,
)
from raylite.data.iterator import DataIterator
from raylite.data.preprocessor import Preprocessor
from raylite.data.read_api import (
    from_arrow,
    from_arrow_refs,
    from_blocks,
    from_items,
    from_numpy,
    from_numpy_refs,
    from_pandas,
    from_pandas_refs,
    range,
    range_tensor,
    read_datasource,
)

__all__ = [
    "ActorPoolStrategy",
    "BlockBasedFileDatasink",
    "DataContext",
    "DataIterator",
    "Dataset",
    "DatasetContext",
    "Datasink",
    "Datasource",
    "ExecutionOptions",
    "ExecutionResources",
    "FileShuffleConfig",
    "Preprocessor",
    "ReadTask",
    "RowBasedFileDatasink",
    "SaveMode",
    "Schema",
    "TaskPoolStrategy",
    "from_arrow",
    "from_arrow_refs",
    "from_blocks",
    "from_dask",
    "from_huggingface",
    "from_items",
    "from_modin",
    "from_numpy",
    "from_numpy_refs",
    "from_pandas",
    "from_pandas_refs",
    "from_torch",
    "range",
    "range_tensor",
    "read_binary_files",
    "read_csv",
    "read_datasource",
    "read_images",
    "read_json",
    "read_numpy",
    "read_parquet",
    "read_sql",
    "read_text",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        raise _absent("module 'raylite.data'", name)
