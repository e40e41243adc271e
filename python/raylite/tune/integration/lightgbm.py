"""Reports from `lightgbm.train` and `lightgbm.cv`."""

from __future__ import annotations

import os
from typing import Any

from lightgbm import Booster

from raylite.tune._checkpoint import Checkpoint
from raylite.tune.integration._boosting import BoostingReporter

__all__ = ["TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(BoostingReporter):
    CHECKPOINT_NAME = "model.txt"

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        return Booster(model_file=os.path.join(checkpoint.path, filename))

    def __call__(self, env: Any) -> None:
        latest = {}
        for data, metric, value, _, *rest in env.evaluation_result_list:
            if not rest or rest[0] is None:
                latest[f"{data}-{metric}"] = value
            else:  # From cross-validation.
                latest.update({f"{data}-{metric}-mean": value, f"{data}-{metric}-stdv": rest[0]})
        is_last = env.iteration == env.end_iteration - 1
        saves = self._is_due(env.iteration) or (is_last and self._saves_at_end)
        self._report(latest, env.model if saves else None)
