"""The way to run an experiment, and to go on with one."""

from __future__ import annotations

import os
from typing import Any

from raylite._base.validators import require, show
from raylite._training.config import RunConfig
from raylite._training.location import Location, requiring_credentials
from raylite.tune import _journal, _pickles, registry
from raylite.tune._config import ResumeConfig, TuneConfig
from raylite.tune._controller import Controller
from raylite.tune._experiment_state import ExperimentSpec, location_for
from raylite.tune.analysis import ExperimentAnalysis, _require_journal
from raylite.tune.result_grid import ResultGrid

__all__ = ["Tuner"]

_Resume = ResumeConfig.ResumeType


class Tuner:
    """Runs a trainable with configs from `param_space`.

    Args:
        trainable: A function of a config, a subclass of `Trainable`, a trainer, or a
            registered name.
        param_space: A dict, or an object with `to_dict()`. At any depth, values may be ranges such
            as `tune.uniform(0, 1)`, or grids.
    """

    def __init__(
        self,
        trainable: Any = None,
        *,
        param_space: Any = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        if hasattr(trainable, "as_trainable"):
            run_config = trainable._experiment_config(run_config)
            trainable = trainable.as_trainable()
        registry._resolve(trainable)
        require("tune_config", tune_config, (TuneConfig, type(None)), "a TuneConfig")
        require("run_config", run_config, (RunConfig, type(None)), "a RunConfig")
        self._trainable = trainable
        self._space = _as_space(param_space)
        self._tune_config = tune_config or TuneConfig()
        self._run_config = run_config or RunConfig()
        self._folder: Location | None = None
        self._resume: ResumeConfig | None = None
        self._results: ResultGrid | None = None

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Any = None,
        storage_filesystem: Any = None,
        _resume_config: ResumeConfig | None = None,
        *,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> Tuner:
        """Return a tuner whose `fit` goes on with the experiment in that folder.

        Finished trials stay as they are, and the others go on from their latest checkpoints.
        This unpickles the experiment's settings, so restore only folders that you trust.

        Args:
            path: The experiment's folder: a local path, a URI, or a path in `storage_filesystem`.
            resume_unfinished: False ends the unfinished trials as they are, and starts no new ones.
            resume_errored: Whether failed trials go on from their checkpoints.
            restart_errored: Whether failed trials start over.
            param_space: Replaces the saved one, as do `tune_config` and `run_config`. It is
                needed if the saved space had refs in it.
        """
        if resume_errored and restart_errored:
            raise ValueError("Choose one of resume_errored and restart_errored.")
        folder = Location.parse("path", path, storage_filesystem)
        _require_journal(folder)
        given = {"param_space": param_space, "tune_config": tune_config, "run_config": run_config}
        with requiring_credentials():
            settings = {
                name: _pickles.load_setting(folder, name) if value is None else value
                for name, value in given.items()
            }
        tuner = cls(trainable, **settings)
        errored = (
            _Resume.RESUME
            if resume_errored
            else _Resume.RESTART
            if restart_errored
            else _Resume.SKIP
        )
        unfinished = _Resume.RESUME if resume_unfinished else _Resume.SKIP
        tuner._folder = folder
        tuner._resume = _resume_config or ResumeConfig(unfinished=unfinished, errored=errored)
        return tuner

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        return _journal.exists(Location.parse("path", path, storage_filesystem))

    def fit(self) -> ResultGrid:
        """Run the trials. A failed trial does not make this raise: see `ResultGrid.errors`.

        After Ctrl-C, it returns the results so far.
        """
        folder = self._folder or location_for(self._trainable, self._run_config)
        spec = ExperimentSpec(
            self._trainable,
            self._space,
            self._tune_config,
            self._run_config,
            folder,
            self._resume,
            saves_at_end_by_default=True,
        )
        self._results = ResultGrid(_run_all([spec]))
        return self._results

    def get_results(self) -> ResultGrid:
        """Return what `fit` did, or after `restore`, what the folder holds, without running."""
        if self._results is not None:
            return self._results
        if self._folder is None:
            raise RuntimeError("This Tuner has no results yet. Call fit(), or Tuner.restore().")
        return ResultGrid(ExperimentAnalysis(self._folder))


def _as_space(given: Any) -> dict[str, Any]:
    space = {} if given is None else given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(space, dict):
        expected = "a dict such as {'lr': tune.uniform(0, 1)}"
        raise ValueError(f"The search space must be {expected}, not {show(space)}.")
    return space


def _run_all(specs: list[ExperimentSpec]) -> ExperimentAnalysis:
    controller = Controller(specs)
    controller.run()
    first, scheduler = specs[0], controller.scheduler
    return ExperimentAnalysis(
        first.location,
        trials=controller.trials,
        default_metric=first.tune.metric or scheduler.metric,
        default_mode=first.tune.mode or getattr(scheduler, "_mode", None),
    )
