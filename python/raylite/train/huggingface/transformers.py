"""What a `Trainer` of Transformers needs to run in a `TorchTrainer`'s workers."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any

from raylite._training.checkpoint import Checkpoint
from raylite.train import _session
from raylite.train.torch import _data, torch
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
    """A `Trainer` that resumes skips all its earlier batches in its first epoch, whose length it
    does not know. So that epoch is stretched to the end of the one in which it stopped."""

    def __init__(self, batches: Iterable[Any], skipped: Callable[[], int]) -> None:
        self._batches, self._skipped = batches, skipped

    def __iter__(self) -> Iterator[Any]:
        skipped, self._skipped, length = self._skipped(), int, 0
        for batch in self._batches:
            length += 1
            yield batch
        if 0 < length <= skipped:
            yield from repeat(None, (skipped // length - 1) * length)
            yield from self._batches


def _loader_of(given: Any, skipped: Callable[[], int] = int) -> Any:
    """Return a loader for the batches of a dataset's shard, and None for anything else."""
    batching = sys.modules.get("raylite.data._batching")
    if batching is None or not isinstance(given, batching.Repeatable):
        return None
    return _data.DataLoader(_Batches(given, skipped), batch_size=None)


def _gather_rows(accelerator: Any, values: Any) -> Any:
    """Gather tensors whose first dimensions differ among the ranks, as last batches may."""
    if isinstance(values, Mapping):
        return {key: _gather_rows(accelerator, value) for key, value in values.items()}
    if isinstance(values, (list, tuple)):
        return type(values)(_gather_rows(accelerator, value) for value in values)
    rows = torch.atleast_1d(values)
    counts = accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    parts = accelerator.gather(accelerator.pad_across_processes(rows)).chunk(len(counts))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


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
            def skipped() -> int:
                steps = 0 if self.args.ignore_data_skip else self.state.global_step
                return int(steps * self.args.gradient_accumulation_steps)

            loader = _loader_of(self.train_dataset, skipped)
            return super().get_train_dataloader() if loader is None else loader

        def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
            chosen = self.eval_dataset if eval_dataset is None else eval_dataset
            loader = _loader_of(self.eval_dataset[chosen] if isinstance(chosen, str) else chosen)
            return super().get_eval_dataloader(eval_dataset) if loader is None else loader

        def get_test_dataloader(self, test_dataset: Any) -> Any:
            loader = _loader_of(test_dataset)
            return super().get_test_dataloader(test_dataset) if loader is None else loader

        def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(getattr(dataloader, "dataset", None), _Batches):
                self.gather_function = partial(
                    _gather_rows, self.accelerator
                )  # The loop resets it.
            return super().evaluation_loop(dataloader, *args, **kwargs)

    trainer.__class__ = Prepared
    return trainer
