"""What `fit` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raylite._base.extras import import_extra
from raylite._training import result as training
from raylite._training.location import Location
from raylite._training.values import flatten_dict
from raylite.train import _run_folder
from raylite.train.error import TrainingFailedError

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass
class Result(training.Result):
    """How a run ended.

    `metrics` are those of the latest checkpoint, or with no checkpoint, of the last report.
    `return_value` is what rank 0's function returned.
    """

    return_value: Any = None

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], storage_filesystem: Any = None
    ) -> training.Result:
        """Read the folder of a run, also of one that has not finished, or of a trial of Tune."""
        location = Location.parse("path", path, storage_filesystem)
        if not (location / _run_folder.MANIFEST).is_file() and (location / "params.json").is_file():
            from raylite.tune import result_grid

            return result_grid.Result.from_path(path, storage_filesystem)
        manifest = _run_folder.read_manifest(location)
        last = [] if manifest["checkpoints"] else _run_folder.read_history(location)[-1:]
        result = result_of(location, manifest["checkpoints"], last[0]["metrics"] if last else {})
        result.error = TrainingFailedError(manifest["error"]) if manifest["error"] else None
        return result

    @cached_property
    def metrics_dataframe(self) -> DataFrame:
        """A row for each report."""
        pandas = import_extra("pandas", "metrics_dataframe", "train")
        rows = [flatten_dict(each["metrics"]) for each in _run_folder.read_history(self._location)]
        frame: DataFrame = pandas.DataFrame(rows)
        return frame


def result_of(location: Location, entries: list[_run_folder.Entry], last: dict[str, Any]) -> Result:
    saved = _run_folder.saved_checkpoints(location, entries)
    checkpoint, metrics = saved[-1] if saved else (None, last)
    stored = None if location.is_local else location
    return Result(metrics, checkpoint, None, location.path, saved, stored)
