"""Turns Tune's callbacks for XGBoost and LightGBM into Train's."""

from __future__ import annotations

from typing import Any

from raylite._training.checkpoint import Checkpoint
from raylite.train import _session
from raylite.tune import _session as trial
from raylite.tune.integration._boosting import BoostingReporter


class RankReporter(BoostingReporter):
    """Every rank has the same model, so only the first saves it."""

    @property
    def _run(self) -> Any:
        return _session.current or trial.current

    def _send(self, metrics: dict[str, Any], checkpoint: Checkpoint | None = None) -> None:
        _session.report(metrics, checkpoint)

    def _report(self, evaluations: dict[str, Any], model: Any = None) -> None:
        is_first = _session.current is None or _session.current.info.world_rank == 0
        super()._report(evaluations, model if is_first else None)


def checked_function(library: str, function: Any, *older_settings: Any) -> Any:
    if function is None or any(each is not None for each in older_settings):
        raise ValueError(
            "This trainer takes a training function, and no label_column, params or "
            f"num_boost_round. In it, call {library}.train() on get_dataset_shard('train')"
            ".materialize().to_pandas(), with callbacks=[RayTrainReportCallback()]."
        )
    return function
