"""What a `Trainer` of Transformers needs to run in a `TorchTrainer`'s workers."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from raylite._training.checkpoint import Checkpoint
from raylite.train import _session
from raylite.train.torch import _data
from raylite.tune.utils import _optional

__all__ = ["RayTrainReportCallback", "prepare_trainer"]

_transformers: Any = _optional("transformers", "raylite.train.huggingface", "transformers")


class RayTrainReportCallback(_transformers.TrainerCallback):  # type: ignore[misc]
    """Whenever the `Trainer` saves, reports that checkpoint with the latest of each logged value.

    To go on from it, pass its folder `CHECKPOINT_NAME` to `train(resume_from_checkpoint=...)`.
    """

    CHECKPOINT_NAME = "checkpoint"

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        metrics = {name: value for logged in state.log_history for name, value in logged.items()}
        saved = os.path.abspath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
        # A node's ranks usually share that folder, and each must have finished its own files.
        session = _session.required("This callback")
        folders = session.meet("on_save", (session.info.node_rank, saved))
        is_first = folders.index((session.info.node_rank, saved)) == session.info.world_rank
        with tempfile.TemporaryDirectory() as folder:
            os.symlink(saved, os.path.join(folder, self.CHECKPOINT_NAME))
            _session.report(
                metrics, Checkpoint(folder) if is_first and os.path.isdir(saved) else None
            )


class _Batches(_data.IterableDataset):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def _loader_of(given: Any) -> Any:
    """Return a loader for the batches of a dataset's shard, and None for anything else."""
    batching = sys.modules.get("raylite.data._batching")
    if batching is None or not isinstance(given, batching.Repeatable):
        return None
    return _data.DataLoader(_Batches(given), batch_size=None)


def prepare_trainer(trainer: Any) -> Any:
    """Let a `Trainer` take `get_dataset_shard(name).iter_torch_batches()` as a dataset."""
    world_size = _session.required("prepare_trainer()").info.world_size
    if trainer.args.world_size != world_size:
        raise RuntimeError(
            f"The Trainer counts {trainer.args.world_size} processes, and the run has "
            f"{world_size}. Make its TrainingArguments in the training function."
        )

    class Prepared(type(trainer)):  # type: ignore[misc]
        def get_train_dataloader(self) -> Any:
            loader = _loader_of(self.train_dataset)
            return super().get_train_dataloader() if loader is None else loader

        def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
            chosen = self.eval_dataset if eval_dataset is None else eval_dataset
            loader = _loader_of(self.eval_dataset[chosen] if isinstance(chosen, str) else chosen)
            return super().get_eval_dataloader(eval_dataset) if loader is None else loader

    trainer.__class__ = Prepared
    return trainer
