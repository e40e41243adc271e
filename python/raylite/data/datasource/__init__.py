"""The classes with which a library adds its own sources, sinks and file formats."""

from raylite.data.datasource.datasink import Datasink, TaskContext, WriteResult, WriteReturnType
from raylite.data.datasource.datasource import Datasource, ReadTask
from raylite.data.datasource.file_based_datasource import FileBasedDatasource, FileShuffleConfig
from raylite.data.datasource.file_datasink import (
    BlockBasedFileDatasink,
    RowBasedFileDatasink,
    SaveMode,
)
from raylite.data.datasource.filename_provider import FilenameProvider
from raylite.data.datasource.partitioning import (
    Partitioning,
    PartitionStyle,
    PathPartitionFilter,
    PathPartitionParser,
)

__all__ = [
    "BlockBasedFileDatasink",
    "Datasink",
    "Datasource",
    "FileBasedDatasource",
    "FileShuffleConfig",
    "FilenameProvider",
    "PartitionStyle",
    "Partitioning",
    "PathPartitionFilter",
    "PathPartitionParser",
    "ReadTask",
    "RowBasedFileDatasink",
    "SaveMode",
    "TaskContext",
    "WriteResult",
    "WriteReturnType",
]
