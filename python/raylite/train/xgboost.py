"""Training one XGBoost model on rows that are divided among workers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from xgboost.collective import CommunicatorContext
from xgboost.tracker import RabitTracker

from raylite._base.validators import refused, require
from raylite.train import _session
from raylite.train._boosting import RankReporter, checked_function
from raylite.train._worker_group import WorkerGroup
from raylite.train.backend import Backend, BackendConfig
from raylite.train.data_parallel_trainer import DataParallelTrainer
from raylite.tune.integration.xgboost import TuneReportCheckpointCallback

__all__ = ["RayTrainReportCallback", "XGBoostConfig", "XGBoostTrainer"]

_tracker: Any = None  # In rank 0, so that it ends with the workers.
_arguments: dict[str, Any] = {}


@dataclass
class XGBoostConfig(BackendConfig):
    xgboost_communicator: str = "rabit"

    _imports = (__name__,)

    def __post_init__(self) -> None:
        refused("Leave it out.", "rabit")("xgboost_communicator", self.xgboost_communicator)

    @property
    def backend_cls(self) -> type[Backend]:
        return _XGBoostBackend

    @property
    def train_func_context(self) -> Callable[[], AbstractContextManager[Any]]:
        return _communicator


class _XGBoostBackend(Backend):
    def on_start(self, worker_group: WorkerGroup, backend_config: XGBoostConfig) -> None:
        worker_group.execute(_note_tracker, worker_group.execute_single(0, _start_tracker))


def _start_tracker() -> dict[str, Any]:
    global _tracker
    info = _session.required("A backend").info
    _tracker = RabitTracker(n_workers=info.world_size, host_ip=info.host, sortby="task")
    _tracker.start()
    return dict(_tracker.worker_args())


def _note_tracker(arguments: dict[str, Any]) -> None:
    rank = _session.required("A backend").info.world_rank
    _arguments.update(arguments, dmlc_task_id=f"{rank:09d}")  # Its ranks go by this text's order.


def _communicator() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = CommunicatorContext(**_arguments)
    return context


class XGBoostTrainer(DataParallelTrainer):
    """In its workers, `xgboost.train` on each rank's rows builds one model of them all."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any] | None = None,
        *,
        xgboost_config: XGBoostConfig | None = None,
        label_column: Any = None,
        params: Any = None,
        num_boost_round: Any = None,
        **settings: Any,
    ) -> None:
        require("xgboost_config", xgboost_config, (XGBoostConfig, type(None)), "an XGBoostConfig")
        function = checked_function(
            "xgboost", train_loop_per_worker, label_column, params, num_boost_round
        )
        super().__init__(function, backend_config=xgboost_config or XGBoostConfig(), **settings)


class RayTrainReportCallback(RankReporter, TuneReportCheckpointCallback):
    """Reports each round's evaluations, and saves the model every `frequency` rounds and last."""
