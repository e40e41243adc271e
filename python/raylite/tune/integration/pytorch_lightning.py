"""Reports from a Lightning `Trainer`, of the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from raylite._base.validators import suggest
from raylite.tune import _session
from raylite.tune.integration._reporting import (
    Metrics,
    chosen_events,
    lightning_package,
    metric_names,
    report_with_file,
)
from raylite.tune.utils import _optional

__all__ = ["TuneCallback", "TuneReportCallback", "TuneReportCheckpointCallback"]

_Callback: Any = _optional(
    lightning_package(), "Tune's callback for Lightning", "lightning"
).Callback
_EVENTS = [name.removeprefix("on_") for name in dir(_Callback) if name.startswith("on_")]


class TuneCallback(_Callback):  # type: ignore[misc]
    """Calls `_handle` at the hooks that `on` names, each without its "on_"."""

    def __init__(self, on: str | list[str] = "validation_end") -> None:
        self._events = chosen_events("on", on, _EVENTS)

    def _handle(self, trainer: Any, pl_module: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _handle(trainer, pl_module).")


def _hook(event: str) -> Callable[..., None]:
    def hook(self: TuneCallback, trainer: Any, pl_module: Any = None, *_: Any, **__: Any) -> None:
        if event in self._events:
            self._handle(trainer=trainer, pl_module=pl_module)

    return hook


for _event in _EVENTS:
    setattr(TuneCallback, f"on_{_event}", _hook(_event))


class TuneReportCheckpointCallback(TuneCallback):
    """Reports what the module has logged, with a checkpoint that `Trainer.fit` can go on from.

    Args:
        metrics: Which to report, or a dict of new names for them. The default is all.
        filename: The checkpoint's file, in its folder.
        on: The hooks at which to report, such as "train_epoch_end".
    """

    def __init__(
        self,
        metrics: Metrics = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | list[str] = "validation_end",
    ) -> None:
        super().__init__(on)
        self._names = metric_names(metrics)
        self._filename = filename
        self._saves = save_checkpoints

    def _handle(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        logged = trainer.callback_metrics
        names = self._names or {name: name for name in logged}
        for name in set(names.values()) - logged.keys():
            hint = suggest(name, logged) if logged else "Call self.log() with it."
            warnings.warn(f"The module has not logged {name!r}. {hint}", stacklevel=1)
        metrics = {new: logged[old].item() for new, old in names.items() if old in logged}
        if metrics and self._saves:
            report_with_file(metrics, self._filename, trainer.save_checkpoint)
        elif metrics:
            _session.report(metrics)


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports with no checkpoints."""

    def __init__(self, metrics: Metrics = None, on: str | list[str] = "validation_end") -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)
