"""Reports from `lightgbm.train` and `lightgbm.cv`."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from lightgbm import Booster, CVBooster

from raylite._training.checkpoint import Checkpoint
from raylite.tune.integration._boosting import BoostingReporter

__all__ = ["TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(BoostingReporter):
    """After early stopping, the last report has the best round's metrics and model."""

    CHECKPOINT_NAME = "model.txt"

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        """Return a `Booster`, or the `CVBooster` of a cross-validation."""
        with checkpoint.as_directory() as folder:
            with open(path := os.path.join(folder, filename), "rb") as file:
                is_json = file.read(1) == b"{"
            return (CVBooster if is_json else Booster)(model_file=path)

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
        if env.iteration == env.begin_iteration:
            self._history: dict[int, dict[str, Any]] = {}  # By the count of rounds.
        self._history[env.iteration + 1] = latest
        if self._saves_at_end and (session := self._run) is not None:
            saved_rounds = env.iteration + 1 if saves else None
            session.before_report = partial(self._finish, env.model, self._history, saved_rounds)

    def _finish(self, model: Any, history: dict[int, Any], saved_rounds: int | None) -> None:
        """LightGBM calls no callback when it stops early. It only sets `best_iteration`."""
        best = model.best_iteration
        if best > 0 and self._run is not None:
            self._run.before_report = lambda: None
            if best != saved_rounds:
                self._report(history.get(best, history[max(history)]), model)

    def _serialize(self, model: Any) -> bytes:
        return str(model.model_to_string()).encode()
