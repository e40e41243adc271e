"""Data-parallel training, with the interface of Ray Train."""

import typing as _typing

from raylite._training.callback import UserCallback
from raylite._training.checkpoint import Checkpoint
from raylite._training.config import CheckpointConfig, FailureConfig, RunConfig, SyncConfig
from raylite.train._config import DataConfig, ScalingConfig
from raylite.train._result import Result
from raylite.train._session import (
    CheckpointUploadMode,
    TrainContext,
    get_checkpoint,
    get_context,
    get_dataset_shard,
    report,
)
from raylite.train.backend import BackendConfig
from raylite.train.data_parallel_trainer import DataParallelTrainer
from raylite.train.error import TrainingFailedError, WorkerGroupError

__all__ = [
    "TRAIN_DATASET_KEY",
    "BackendConfig",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointUploadMode",
    "DataConfig",
    "DataParallelTrainer",
    "FailureConfig",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "SyncConfig",
    "TrainContext",
    "TrainingFailedError",
    "UserCallback",
    "WorkerGroupError",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "report",
]

TRAIN_DATASET_KEY = "train"

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        """Load `train.torch` and the like at first use, also in a worker that has only `train`."""
        from importlib import import_module

        if name not in ("collective", "huggingface", "lightgbm", "lightning", "torch", "xgboost"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
