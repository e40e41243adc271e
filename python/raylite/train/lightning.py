"""What a Lightning `Trainer` needs to run in a `TorchTrainer`'s workers."""

from __future__ import annotations

import os
import shutil
import tempfile
from importlib import import_module
from typing import Any

from raylite._training import storage
from raylite._training.checkpoint import Checkpoint
from raylite._training.checks import check_count
from raylite.train import _session
from raylite.train.collective import broadcast_from_rank_zero
from raylite.train.torch import get_device
from raylite.tune.integration._reporting import lightning_package
from raylite.tune.utils import _optional

__all__ = [
    "RayDDPStrategy",
    "RayDeepSpeedStrategy",
    "RayFSDPStrategy",
    "RayLightningEnvironment",
    "RayTrainReportCallback",
    "prepare_trainer",
]

_lightning: Any = _optional(lightning_package(), "raylite.train.lightning", "lightning")
_strategies: Any = _lightning.strategies
_environments: Any = import_module(f"{_lightning.__name__}.plugins.environments")


class _OnWorkers:
    @property
    def root_device(self) -> Any:
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        info = _session.required("A strategy of raylite.train.lightning").info
        return {"num_replicas": info.world_size, "rank": info.world_rank}


class RayDDPStrategy(_OnWorkers, _strategies.DDPStrategy):  # type: ignore[misc]
    """`DDPStrategy` on this rank's device."""


class RayFSDPStrategy(_OnWorkers, _strategies.FSDPStrategy):  # type: ignore[misc]
    """`FSDPStrategy` on this rank's device."""


class RayDeepSpeedStrategy(_OnWorkers, _strategies.DeepSpeedStrategy):  # type: ignore[misc]
    """`DeepSpeedStrategy` on this rank's device."""


class RayLightningEnvironment(_environments.LightningEnvironment):  # type: ignore[misc]
    """Tells Lightning the ranks that Train has given out. Its base reads the local one itself."""

    def world_size(self) -> int:
        return _session.get_context().get_world_size()

    def global_rank(self) -> int:
        return _session.get_context().get_world_rank()

    def teardown(self) -> None:
        """Its base would take WORLD_SIZE out of the environment."""


class RayTrainReportCallback(_lightning.Callback):  # type: ignore[misc]
    """Reports what the module has logged, with a checkpoint that `Trainer.fit` can go on from.

    Args:
        checkpoint_frequency: The epochs from one report to the next. The last one always reports.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(
        self,
        checkpoint_upload_mode: _session.CheckpointUploadMode | None = None,
        validation: Any = False,
        checkpoint_frequency: int = 1,
    ) -> None:
        check_count("checkpoint_frequency", checkpoint_frequency, 1)
        self._mode = checkpoint_upload_mode or _session.CheckpointUploadMode.SYNC
        self._validation = validation
        self._frequency = checkpoint_frequency

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        epochs = trainer.current_epoch + 1
        is_last = trainer.should_stop or trainer.global_step == trainer.max_steps
        if epochs % self._frequency and epochs != trainer.max_epochs and not is_last:
            return
        place = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        # A strategy that saves shards has every rank write to the path of rank 0.
        folder = os.path.join(tempfile.gettempdir(), f"lightning_{os.urandom(8).hex()}")
        folder = broadcast_from_rank_zero(folder)
        try:
            with storage.writing(folder, storage.TO_MOVE_TEMP):
                os.makedirs(folder, 0o700, exist_ok=True)
                trainer.save_checkpoint(os.path.join(folder, self.CHECKPOINT_NAME))
            _session.report(
                {**trainer.callback_metrics, **place},
                Checkpoint(folder),
                checkpoint_upload_mode=self._mode,
                validation=self._validation,
            )
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def prepare_trainer(trainer: Any) -> Any:
    """Check that a `Trainer` has a strategy and the environment of this module, and return it."""
    if not isinstance(trainer.strategy, _OnWorkers):
        raise RuntimeError(
            f"The Trainer's strategy is a {type(trainer.strategy).__name__}, so its ranks would "
            "not train together. Give it strategy=RayDDPStrategy()."
        )
    environment = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
    if not isinstance(environment, RayLightningEnvironment):
        raise RuntimeError(
            f"The Trainer takes its ranks from a {type(environment).__name__}. Give it "
            "plugins=[RayLightningEnvironment()]."
        )
    return trainer
