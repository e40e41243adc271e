"""What the callbacks for XGBoost and LightGBM share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from raylite._base.validators import suggest
from raylite._training.checkpoint import Checkpoint
from raylite.tune import _session
from raylite.tune.integration._reporting import Metrics, metric_names, report_with_file


class BoostingReporter:
    """Reports each round's evaluations, as "<data set>-<metric>".

    Args:
        metrics: Which to report, or a dict of new names for them. The default is all.
        frequency: The rounds from one checkpoint to the next, or 0 for none.
        checkpoint_at_end: Whether the final model is saved in any case, after early stopping too.
    """

    CHECKPOINT_NAME = ""

    def __init__(
        self,
        metrics: Metrics = None,
        filename: str | None = None,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        self._names = metric_names(metrics)
        self._filename = filename or self.CHECKPOINT_NAME
        self._frequency = frequency
        self._saves_at_end = checkpoint_at_end
        self._postprocess = results_postprocessing_fn

    @property
    def _run(self) -> Any:
        """What the reports go to. It has the hook `before_report`."""
        return _session.current

    def _send(self, metrics: dict[str, Any], checkpoint: Checkpoint | None = None) -> None:
        _session.report(metrics, checkpoint=checkpoint)

    def _is_due(self, round_number: int) -> bool:
        return bool(self._frequency) and (round_number + 1) % self._frequency == 0

    def _report(self, evaluations: dict[str, Any], model: Any = None) -> None:
        for name in set(self._names.values()) - evaluations.keys():
            raise KeyError(f"No evaluation is named {name!r}. {suggest(name, evaluations)}")
        metrics = {new: evaluations[old] for new, old in self._names.items()} or evaluations
        if self._postprocess is not None:
            metrics = self._postprocess(metrics)
        if model is None:
            self._send(metrics)
            return
        data = self._serialize(model)
        report_with_file(
            metrics, self._filename, lambda path: Path(path).write_bytes(data), self._send
        )

    def _serialize(self, model: Any) -> bytes:
        """The libraries' own `save_model` would not say why a write failed."""
        raise NotImplementedError
