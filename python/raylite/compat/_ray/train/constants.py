"""Names that libraries import."""

from raylite.train import TRAIN_DATASET_KEY
from raylite.train._placement import SPREAD_VARIABLE as TRAIN_ENABLE_WORKER_SPREAD_ENV

__all__ = ["TRAIN_DATASET_KEY", "TRAIN_ENABLE_WORKER_SPREAD_ENV"]
