"""Reports from `xgboost.train` and `xgboost.cv`."""

from __future__ import annotations

import os
from typing import Any

from xgboost import Booster
from xgboost.callback import TrainingCallback

from raylite.tune._checkpoint import Checkpoint
from raylite.tune.integration._boosting import BoostingReporter

__all__ = ["TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(BoostingReporter, TrainingCallback):  # type: ignore[misc]
    CHECKPOINT_NAME = "model.ubj"
    _unsaved: dict[str, Any] | None = None

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        return Booster(model_file=os.path.join(checkpoint.path, filename))

    def after_iteration(self, model: Any, epoch: int, evals_log: dict[str, Any]) -> bool:
        latest = {
            f"{data}-{metric}": values[-1]
            for data, metrics in evals_log.items()
            for metric, values in metrics.items()
        }
        saves = self._is_due(epoch) and isinstance(model, Booster)
        self._unsaved = None if saves else latest
        self._report(latest, model if saves else None)
        return False

    def after_training(self, model: Any) -> Any:
        if self._saves_at_end and self._unsaved is not None and isinstance(model, Booster):
            self._report(self._unsaved, model)
        return model
