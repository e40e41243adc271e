"""What code inside a trial can ask of Tune."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from raylite._base.validators import require
from raylite._training.checkpoint import Checkpoint

if TYPE_CHECKING:
    from raylite.tune.resources import PlacementGroupFactory


class TrialInfo(NamedTuple):
    trial_id: str
    name: str
    experiment_name: str
    folder: str
    bundles: list[dict[str, float]]
    strategy: str


class Session:
    """The trial that runs in this process."""

    def __init__(self, info: TrialInfo, node_ip: str, driver_folder: str | None) -> None:
        self.info = info
        self.node_ip = node_ip
        self.driver_folder = driver_folder  # The driver's working directory, if on this node.
        self.checkpoint: Checkpoint | None = None
        # The folder that `Trainable.save` need not sync, because the driver syncs a copy.
        self.outgoing: str | None = None
        self.report: Callable[[dict[str, Any], Checkpoint | None], None] | None = None
        # Two hooks for the LightGBM and MLflow adapters, which get no call when training ends.
        # Only function trainables run them.
        self.before_report: Callable[[], None] = lambda: None  # Also called after the function.
        self.at_end = ExitStack()  # Exits in the function's thread, and sees its exception.


current: Session | None = None


def report(
    metrics: Mapping[str, Any] | None = None, *, checkpoint: Checkpoint | None = None, **named: Any
) -> None:
    """End an iteration of a function trainable. This returns once the result is in the journal.

    If the trial is to stop or pause, the call raises `SystemExit`. The checkpoint's folder may
    be deleted afterwards. Metrics can also be given by name: `report(loss=0.1)`.
    """
    if metrics is not None:
        require("metrics", metrics, (Mapping,), "a dict such as {'loss': 0.1}")
    if checkpoint is not None:
        require("checkpoint", checkpoint, (Checkpoint,), "Checkpoint.from_directory(folder)")
    if current is None:
        warnings.warn(
            "tune.report() was called outside a trial's own process, so it does nothing. From a "
            "trial's tasks and actors, return the metrics and report them in the trial.",
            stacklevel=2,
        )
    elif current.report is None:
        raise RuntimeError("A Trainable cannot call tune.report(). Return the metrics from step().")
    else:
        current.report({**(metrics or {}), **named}, checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """Return the checkpoint that this trial is to go on from, if there is one."""
    return None if current is None else current.checkpoint


class TuneContext:
    """Describes the calling trial. Outside a trial, every answer is None."""

    def get_trial_id(self) -> str | None:
        return None if self._trial is None else self._trial.trial_id

    def get_trial_name(self) -> str | None:
        return None if self._trial is None else self._trial.name

    def get_experiment_name(self) -> str | None:
        return None if self._trial is None else self._trial.experiment_name

    def get_trial_dir(self) -> str | None:
        """Return a folder on the trial's node whose files end up in the trial's folder."""
        return None if self._trial is None else self._trial.folder

    def get_trial_resources(self) -> PlacementGroupFactory | None:
        from raylite.tune.resources import PlacementGroupFactory

        if self._trial is None:
            return None
        return PlacementGroupFactory(self._trial.bundles, self._trial.strategy)

    @property
    def _trial(self) -> TrialInfo | None:
        return None if current is None else current.info


def get_context() -> TuneContext:
    return TuneContext()
