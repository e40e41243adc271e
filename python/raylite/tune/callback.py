"""Hooks that run in the driver as an experiment goes on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylite._training.checkpoint import Checkpoint
    from raylite.tune.trial import Trial

__all__ = ["Callback"]


class Callback:
    """Override any of these. All arguments are passed by name.

    `iteration` counts the turns of the driver's loop. An exception ends the experiment, which can
    then be restored.
    """

    def setup(self, **info: Any) -> None:
        """Called first, with `stop`, `num_samples` and `total_num_samples`."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """A turn of the loop begins."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """A turn of the loop ends."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial has started, or started again."""

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial has started from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        """A result may be changed here. `result["should_checkpoint"] = True` makes a class save."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A checkpoint has arrived."""

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """A checkpoint has arrived. Unlike `on_trial_save`, this hook is given the checkpoint."""

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial has ended or was stopped, and its files have arrived."""

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial has failed, and will be tried again."""

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial has failed for good."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """Called last."""

    def get_state(self) -> dict[str, Any] | None:
        """Return what `set_state` is to get on a restore. Tune calls this about once a second."""
        return None

    def set_state(self, state: dict[str, Any]) -> None:
        """Take what `get_state` gave."""
