"""Callbacks that log results. Tune writes its own files in each trial's folder regardless."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

from raylite._training.tensorboard import summary_records
from raylite._training.values import as_plain, flatten_dict
from raylite.tune import _logs
from raylite.tune import result as keys
from raylite.tune._tensorboard import TAG_PREFIX, step_of
from raylite.tune._trial_folder import EVENTS_FILE_SUFFIX
from raylite.tune.callback import Callback
from raylite.tune.trial import Trial
from raylite.tune.utils import _optional

__all__ = [
    "CSVLoggerCallback",
    "JsonLoggerCallback",
    "LoggerCallback",
    "TBXLoggerCallback",
    "pretty_print",
]

_EXTRAS_FILE = f"events.out.tfevents.1{EVENTS_FILE_SUFFIX}"


class LoggerCallback(Callback):
    """A callback with simpler hooks."""

    def log_trial_start(self, trial: Trial) -> None:
        """A trial has started, or started again."""

    def log_trial_restore(self, trial: Trial) -> None:
        """A trial has started from a checkpoint."""

    def log_trial_save(self, trial: Trial) -> None:
        """A checkpoint has arrived."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """A trial has reported."""

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """A trial has ended for good."""

    def on_trial_start(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=True)


class CSVLoggerCallback(LoggerCallback):
    """Asks for progress.csv, which every trial has anyway."""


class JsonLoggerCallback(LoggerCallback):
    """Asks for params.json and result.json, which every trial has anyway."""


class TBXLoggerCallback(LoggerCallback):
    """Adds to the scalars that every trial has for TensorBoard: a histogram for each list or array
    of numbers in a result, and the config for its HParams page. It needs tensorboardX."""

    def __init__(self) -> None:
        _optional("tensorboardX", "TBXLoggerCallback")

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        import numpy as np
        from tensorboardX.summary import histogram

        for name, value in _own(result).items():
            if isinstance(value, (list, tuple, np.ndarray)):
                try:
                    values = np.asarray(value, float)
                except (TypeError, ValueError):
                    continue
                if (values := values[np.isfinite(values)]).size:
                    summary = histogram(TAG_PREFIX + name, values, _bins())
                    _append(trial, summary, step_of(result))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        from tensorboardX.summary import hparams

        config = flatten_dict(as_plain(trial.config))
        settings = {k: v if isinstance(v, (int, float)) else str(v) for k, v in config.items()}
        own = _own(trial.last_result)
        metrics = {TAG_PREFIX + k: v for k, v in own.items() if isinstance(v, (int, float))}
        if settings and metrics:
            for summary in hparams(settings, metrics):
                _append(trial, summary, 0)


def pretty_print(result: dict[str, Any], exclude: Iterable[str] | None = None) -> str:
    """Return a result as indented text, without its config."""
    hidden = {keys.CONFIG_PREFIX, "hist_stats", *(exclude or ())}
    shown = {key: value for key, value in result.items() if key not in hidden and value is not None}
    return json.dumps(as_plain(shown), indent=2, sort_keys=True)


@cache
def _bins() -> Any:
    """As in TensorFlow, each bin is a tenth wider than the last, on both sides of zero."""
    import numpy as np

    edges = np.geomspace(1e-12, 1e20, 774)
    return np.concatenate([-edges[::-1], [0], edges])


def _append(trial: Trial, summary: Any, step: int) -> None:
    """tensorboardX's own writer has a thread, which a full disk would end unnoticed."""
    path = os.path.join(trial.local_path, _EXTRAS_FILE)
    is_first = not os.path.exists(path)
    data = summary_records(summary.SerializeToString(), step, time.time(), is_first)
    _logs.write(trial, path, data)


def _own(result: dict[str, Any]) -> dict[str, Any]:
    return flatten_dict({k: v for k, v in result.items() if k not in keys.AUTO_RESULT_KEYS})
