"""The trainer that the others are made from."""

from __future__ import annotations

import os
import re
import tempfile
import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import raylite
from raylite._base.signatures import signature
from raylite._base.validators import ignored, refused, require, show
from raylite._training.callback import UserCallback
from raylite._training.checkpoint import Checkpoint
from raylite._training.config import CheckpointConfig, RunConfig
from raylite._training.values import merge_dicts
from raylite.train._config import DataConfig, ScalingConfig, TrainRunContext
from raylite.train.backend import BackendConfig
from raylite.tune import _session as trial

if TYPE_CHECKING:
    from raylite.train._result import Result

__all__ = ["DataParallelTrainer"]

_TUNED = ("train_loop_config", "scaling_config", "datasets", "dataset_config")


class DataParallelTrainer:
    """Runs one function in each of several workers, and keeps the checkpoints that they report.

    Args:
        train_loop_per_worker: A function of `train_loop_config`, or of nothing.
        backend_config: Says how the workers are connected before the function starts.
        datasets: By name, each a `Dataset` or a function that makes one, for `get_dataset_shard`.
        resume_from_checkpoint: What `get_checkpoint` returns until the run has one of its own.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: dict[str, Any] | None = None,
        backend_config: BackendConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: dict[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
        metadata: Any = None,
        validation_config: Any = None,
    ) -> None:
        refused("Put it in train_loop_config.", {})("metadata", metadata)
        refused("Validate in the training function.")("validation_config", validation_config)
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.backend_config = backend_config or BackendConfig()
        self.scaling_config = scaling_config or ScalingConfig()
        self.run_config = run_config or RunConfig()
        self.datasets = datasets or {}
        self.dataset_config = dataset_config or DataConfig()
        self.resume_from_checkpoint = resume_from_checkpoint
        self._check()

    def fit(self) -> Result:
        """Train to the end. A run that the folder holds goes on from its latest checkpoint.

        Raises:
            TrainingFailedError: If the workers fail, and `FailureConfig` lets them try no more.
        """
        from raylite.train import _controller

        self._check()
        self._check_run_config()
        if not raylite.is_initialized():
            raylite.init()
        if raylite.get_runtime_context().is_local_mode():
            raise RuntimeError(
                "A trainer's workers are processes, which local mode has none of. Call init() "
                "without local_mode. breakpoint() works in a training function."
            )
        function, name = self.train_loop_per_worker, self._function_name
        if _takes_config(function):
            config = {} if self.train_loop_config is None else self.train_loop_config
            function = partial(function, config)
        stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
        location = self.run_config._storage() / (self.run_config.name or f"{name}_{stamp}")
        context = TrainRunContext(
            replace(self.run_config, name=self.run_config.name or location.name),
            self.train_loop_config,
            self.scaling_config,
            self.backend_config,
            self.dataset_config,
        )
        first = self.resume_from_checkpoint
        spec = _controller.RunSpec(context, function, name, self.datasets, location, first)
        return _controller.run(spec)

    def as_trainable(self) -> Callable[[dict[str, Any]], None]:
        """Return a function for Tune, as `Tuner(trainer)` does.

        A trial's config may have `train_loop_config`, which is laid over this trainer's,
        `scaling_config`, `datasets` and `dataset_config`. Reports and checkpoints are the trial's.
        """
        from raylite import tune

        trainer = copy(self)
        hooks = [each for each in self.run_config.callbacks or () if isinstance(each, UserCallback)]
        environment = self.run_config.worker_runtime_env
        trainer.run_config = RunConfig(callbacks=hooks, worker_runtime_env=environment)

        def trainable(config: dict[str, Any]) -> None:
            trainer._for_trial(config)._fit_in_trial()

        def resources(config: dict[str, Any]) -> Any:
            scaling = trainer._for_trial(config).scaling_config
            needs = {name: each * scaling.min_workers for name, each in scaling._bundle.items()}
            # The room is only counted, for Tune to start no more trials than can train at once.
            return {"extra_custom_resources": needs or {"CPU": 0.01}}

        trainable.__name__ = self._function_name
        wrapped: Callable[[dict[str, Any]], None] = tune.with_resources(trainable, resources)
        return wrapped

    def _experiment_config(self, given: RunConfig | None) -> RunConfig:
        """Return a `Tuner`'s settings: the given ones, and for the rest this trainer's."""
        hooks = [
            each for each in self.run_config.callbacks or () if not isinstance(each, UserCallback)
        ]
        own, unset = replace(self.run_config, worker_runtime_env=None, callbacks=hooks), RunConfig()
        require("run_config", given, (RunConfig, type(None)), "a RunConfig")
        chosen = {k: v for k, v in vars(given or unset).items() if v != getattr(unset, k)}
        if "storage_path" in chosen:
            chosen.setdefault("storage_filesystem", None)
        return replace(own, **chosen)

    def _for_trial(self, config: dict[str, Any]) -> DataParallelTrainer:
        for name in config.keys() - _TUNED:
            raise ValueError(
                f"A trainer's param_space takes {', '.join(_TUNED)}, not {name!r}. Write "
                f"{{'train_loop_config': {{{name!r}: ...}}}}."
            )
        trainer = copy(self)
        for name, value in config.items():
            own = getattr(self, name)
            if name == "scaling_config" and isinstance(value, dict):
                value = replace(own, **value)
            elif isinstance(value, dict) and isinstance(own, dict):
                value = merge_dicts(own, value)
            setattr(trainer, name, value)
        trainer._check()
        return trainer

    def _fit_in_trial(self) -> None:
        self.resume_from_checkpoint = trial.get_checkpoint() or self.resume_from_checkpoint
        context = raylite.get_runtime_context()
        session = os.path.join(context.get_temp_dir(), context.get_session_name())
        with tempfile.TemporaryDirectory(prefix="train_", dir=session) as folder:
            self.run_config = replace(
                self.run_config,
                storage_path=folder,
                checkpoint_config=CheckpointConfig(num_to_keep=1),
                callbacks=[*(self.run_config.callbacks or ()), _ReportToTrial()],
                verbose=0,
            )
            self.fit()

    @property
    def _function_name(self) -> str:
        function = getattr(self.train_loop_per_worker, "func", self.train_loop_per_worker)
        return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__)) or "train"

    def _check(self) -> None:
        _takes_config(self.train_loop_per_worker)
        for name, kind in (
            ("backend_config", BackendConfig),
            ("scaling_config", ScalingConfig),
            ("run_config", RunConfig),
            ("dataset_config", DataConfig),
        ):
            require(name, getattr(self, name), (kind,), f"a {kind.__name__}")
        checkpoint, kinds = self.resume_from_checkpoint, (Checkpoint, type(None))
        require("resume_from_checkpoint", checkpoint, kinds, "a Checkpoint")
        require("datasets", self.datasets, (dict,), "a dict such as {'train': dataset}")
        for name, dataset in self.datasets.items():
            if not (callable(dataset) or hasattr(dataset, "streaming_split")):
                raise TypeError(
                    f"datasets[{name!r}] must be a Dataset of raylite.data, not {show(dataset)}. "
                    "Convert it, as with from_pandas(), or load it in the training function."
                )

    def _check_run_config(self) -> None:
        """Refuse what only Tune's experiments have."""
        run, in_loop = self.run_config, "Do that in the training function."
        keep = run.checkpoint_config or CheckpointConfig()
        refused("Return from the training function.")("stop", run.stop)
        refused(in_loop, 0)("checkpoint_frequency", keep.checkpoint_frequency)
        refused(in_loop, False)("checkpoint_at_end", keep.checkpoint_at_end)
        refused("`raylite logs` has each worker's output.", False)("log_to_file", run.log_to_file)
        refused("Only checkpoints reach a run's folder.")("sync_config", run.sync_config)
        ignored("a trainer prints its own progress")("progress_reporter", run.progress_reporter)
        for callback in run.callbacks or ():
            require("A trainer's callback", callback, (UserCallback,), "a train.UserCallback")


class _ReportToTrial(UserCallback):
    def after_report(
        self,
        run_context: TrainRunContext,
        metrics: list[dict[str, Any]],
        checkpoint: Checkpoint | None,
    ) -> None:
        trial.report(metrics[0], checkpoint=checkpoint)


def _takes_config(function: Any) -> bool:
    from inspect import iscoroutinefunction, isgeneratorfunction

    if not callable(function) or iscoroutinefunction(function) or isgeneratorfunction(function):
        raise TypeError(
            "train_loop_per_worker must be a plain function, with no @remote, async or yield, not "
            f"{show(function)}."
        )
    for arguments in ([None], []):
        try:
            signature(function).bind(*arguments)
        except TypeError:
            continue
        return bool(arguments)
    raise ValueError(
        f"train_loop_per_worker must take one argument, the config, or none, unlike "
        f"{show(function)}. Put its other arguments in train_loop_config."
    )
