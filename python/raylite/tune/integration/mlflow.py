"""Logs trials to MLflow."""

from __future__ import annotations

from typing import Any

from raylite.tune import _session
from raylite.tune import result as keys
from raylite.tune._tensorboard import step_of
from raylite.tune._values import flatten_dict
from raylite.tune.logger import LoggerCallback, _own
from raylite.tune.trial import Trial
from raylite.tune.utils import _optional

__all__ = ["MLflowLoggerCallback", "setup_mlflow"]


class MLflowLoggerCallback(LoggerCallback):
    """Makes a run of each trial, with its config, its metrics and, if asked, its folder."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: dict[str, str] | None = None,
        save_artifact: bool = False,
    ) -> None:
        _optional("mlflow", "MLflowLoggerCallback", "mlflow")
        self._uris = tracking_uri, registry_uri
        self._name = experiment_name or "Default"
        self._tags = tags or {}
        self._saves_files = save_artifact
        self._runs: dict[str, str] = {}

    def setup(self, **info: Any) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient(*self._uris)
        found = self._client.get_experiment_by_name(self._name)
        self._id = found.experiment_id if found else self._client.create_experiment(self._name)

    def log_trial_start(self, trial: Trial) -> None:
        if trial.trial_id not in self._runs:
            tags = {**self._tags, keys.TRIAL_ID: trial.trial_id}
            run = self._client.create_run(self._id, tags=tags, run_name=str(trial)).info.run_id
            self._runs[trial.trial_id] = run
            for name, value in flatten_dict(trial.config).items():
                self._client.log_param(run, name, value)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        for name, value in _own(result).items():
            if isinstance(value, (int, float)):
                run = self._runs[trial.trial_id]
                self._client.log_metric(run, name, float(value), step=step_of(result))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if run := self._runs.pop(trial.trial_id, None):
            if self._saves_files:
                self._client.log_artifacts(run, trial.path)
            self._client.set_terminated(run, "FAILED" if failed else "FINISHED")

    def get_state(self) -> dict[str, Any]:
        return {"runs": self._runs}

    def set_state(self, state: dict[str, Any]) -> None:
        self._runs = state["runs"]


def setup_mlflow(
    config: dict[str, Any] | None = None,
    tracking_uri: str | None = None,
    experiment_name: str | None = None,
    run_name: str | None = None,
    tags: dict[str, str] | None = None,
) -> Any:
    """In a trial: start a run with the config as its parameters, and return the mlflow module.

    The address and the experiment's name may also be in `config["mlflow"]`.
    """
    mlflow, context = _optional("mlflow", "setup_mlflow", "mlflow"), _session.get_context()
    parameters = dict(config or {})
    given = parameters.pop("mlflow", {})
    if uri := tracking_uri or given.get("tracking_uri"):
        mlflow.set_tracking_uri(uri)
    if name := experiment_name or given.get("experiment_name") or context.get_experiment_name():
        mlflow.set_experiment(name)
    mlflow.end_run()  # That of an earlier trial in this process.
    mlflow.start_run(run_name=run_name or context.get_trial_name(), tags=tags)
    mlflow.log_params(flatten_dict(parameters))
    return mlflow
