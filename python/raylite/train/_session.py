"""What a training function can ask of its run. In a trial of Tune, it asks that instead.

A rank sends its controller one message at a time, and waits for the answer. A `Meeting` is answered
only once every rank has come to the same one.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from raylite._base.validators import ignored, refused, require, show, suggest
from raylite._training.checkpoint import Checkpoint
from raylite.train import _checkpoint_files
from raylite.tune import _session as trial
from raylite.util import pickling

if TYPE_CHECKING:
    from raylite.data import DataIterator


class Meeting(NamedTuple):
    call: str  # The function that the rank is in.
    payload: Any = None


class Report(NamedTuple):
    metrics: bytes
    folder: str | None  # Names the checkpoint's folder among those of the rank's node.
    name: str | None
    deletes: bool  # Whether the folder is to be deleted afterwards.
    epochs: dict[str, int]  # How many the rank has begun, of each dataset that is divided.


class CheckpointWanted(NamedTuple):
    has: int | None  # The iteration of the one that this rank was given last.


class RankInfo(NamedTuple):
    run_name: str
    world_rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    host: str  # Where the other ranks reach this one.
    scratch: str  # A folder that this node's ranks share, which is deleted when they end.
    trial: trial.TrialInfo | None


class CheckpointUploadMode(Enum):
    SYNC = "SYNC"
    ASYNC = "ASYNC"
    NO_UPLOAD = "NO_UPLOAD"


class Session:
    """The rank that runs in this process."""

    def __init__(self, info: RankInfo, send: Callable[[Any], Any]) -> None:
        self.info = info
        self.gpus: list[int] = []  # Its own, as indexes among those that it sees.
        self.shards: dict[str, DataIterator] = {}
        # Also called after the function. LightGBM's callback gets no call when training ends.
        self.before_report: Callable[[], None] = lambda: None
        self._send = send
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._given: set[str] = set()  # The paths of checkpoints that this rank was given.
        self._iteration: int | None = None
        self._checkpoint: Checkpoint | None = None

    def meet(self, call: str, payload: Any = None) -> Any:
        """Wait for all ranks to make this call. Unless it is "report", return their payloads."""
        return self._ask(Meeting(call, payload))

    def report(
        self, metrics: bytes, checkpoint: Checkpoint | None, name: str | None, deletes: bool
    ) -> None:
        folder = None
        if checkpoint is not None:
            location = checkpoint._existing()
            folder = os.path.realpath(location.path) if location.is_local else str(location)
            deletes = deletes and location.is_local and folder not in self._given
        epochs = {k: part._begun[0] for k, part in self.shards.items() if hasattr(part, "_begun")}
        with self._lock:
            # Ranks may share a folder, so it is read once all have come, and only by one of them.
            is_sender = self.meet("report", Report(metrics, folder, name, deletes, epochs))
            if is_sender is None:
                return
            files = _checkpoint_files.pack(checkpoint) if checkpoint and is_sender else None
            if self.meet("report", files):  # Some rank deletes, and none may write meanwhile.
                if deletes and folder:
                    import shutil

                    shutil.rmtree(folder, ignore_errors=True)
                self.meet("report")

    def get_checkpoint(self) -> Checkpoint | None:
        with self._lock:
            if (latest := self._ask(CheckpointWanted(self._iteration))) is not None:
                iteration, files = latest
                self._checkpoint = _checkpoint_files.receive(
                    files, self.info.scratch, iteration, self.info.world_rank
                )
                self._iteration = iteration
                self._given.add(os.path.realpath(self._checkpoint.path))
            return self._checkpoint

    def _ask(self, message: Any) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "A process that a training worker has forked, such as a DataLoader's, cannot "
                "report or get checkpoints. Do that in the training function."
            )
        with self._lock:
            return self._send(message)


current: Session | None = None


def required(what: str) -> Session:
    if current is None:
        raise RuntimeError(
            f"{what} works only in a training worker. Call it in the function that you give to a "
            "trainer, such as TorchTrainer."
        )
    return current


def report(
    metrics: Mapping[str, Any] | None = None,
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: Any = None,
    validation: Any = False,
    **named: Any,
) -> None:
    """Record metrics, and a checkpoint if there is one. Every rank must call this as often.

    It returns once all have, and the checkpoint is on the disk or in the store. The folder may then
    be deleted. The checkpoint has the files of all ranks, and the metrics are those of rank 0.

    Args:
        checkpoint_dir_name: The checkpoint's folder in the run's. It replaces one of that name.
    """
    mode = CheckpointUploadMode(checkpoint_upload_mode)
    refusal = refused("Give a local folder, and Train stores it.", CheckpointUploadMode.SYNC)
    is_async = mode is CheckpointUploadMode.ASYNC
    waits = ignored("report() returns once the checkpoint is safe")
    (waits if is_async else refusal)("checkpoint_upload_mode", mode)
    refusal("checkpoint_upload_fn", checkpoint_upload_fn)
    refused("Validate in the training function.", False)("validation", validation)
    if current is None:
        refused("A trial numbers its checkpoints.")("checkpoint_dir_name", checkpoint_dir_name)
        if trial.current is None:
            text = "train.report() does nothing outside a training function or a trial."
            warnings.warn(text, stacklevel=2)
        else:
            trial.report(metrics, checkpoint=checkpoint, **named)
        return
    require("metrics", metrics, (Mapping, type(None)), "a dict such as {'loss': 0.1}")
    require("checkpoint", checkpoint, (Checkpoint, type(None)), "Checkpoint.from_directory(folder)")
    if checkpoint_dir_name is not None:
        _checkpoint_files.check_name(checkpoint_dir_name)
    if checkpoint is not None and checkpoint._location.is_file():
        raise ValueError(
            f"The checkpoint {checkpoint.path} is a file. Report a folder that has it."
        )
    current.before_report()
    pickled = pickling.dumps(_detached({**(metrics or {}), **named}))
    deletes = delete_local_checkpoint_after_upload
    current.report(
        pickled, checkpoint, checkpoint_dir_name, is_async if deletes is None else deletes
    )


def _detached(value: Any) -> Any:
    """Turn tensors into numbers or lists, since the reader may have neither a GPU nor PyTorch."""
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    if not hasattr(value, "requires_grad"):
        return value
    return value.tolist() if value.ndim else value.item()  # A sharded tensor has only the second.


def get_checkpoint() -> Checkpoint | None:
    """Return the run's latest checkpoint, which a training function should go on from."""
    return trial.get_checkpoint() if current is None else current.get_checkpoint()


def get_dataset_shard(dataset_name: str | None = None) -> DataIterator | None:
    """Return this rank's part of one of the trainer's `datasets`. Each loop is an epoch."""
    shards = required("get_dataset_shard()").shards
    if dataset_name is None and len(shards) == 1:
        return next(iter(shards.values()))
    if dataset_name not in shards:
        hint = suggest(dataset_name, shards) if shards else "Give it datasets={'train': ...}."
        raise KeyError(f"The trainer has no dataset {show(dataset_name)}. {hint}")
    return shards[dataset_name]


class TrainContext(trial.TuneContext):
    """Describes the calling rank, and the trial that started its trainer, if any."""

    def get_experiment_name(self) -> str | None:
        return super().get_experiment_name() if current is None else current.info.run_name

    def get_world_size(self) -> int:
        return required("get_world_size()").info.world_size

    def get_world_rank(self) -> int:
        return required("get_world_rank()").info.world_rank

    def get_local_rank(self) -> int:
        """Return this rank's place among those of its node."""
        return required("get_local_rank()").info.local_rank

    def get_local_world_size(self) -> int:
        return required("get_local_world_size()").info.local_world_size

    def get_node_rank(self) -> int:
        return required("get_node_rank()").info.node_rank

    @property
    def _trial(self) -> trial.TrialInfo | None:
        return super()._trial if current is None else current.info.trial


def get_context() -> TrainContext:
    return TrainContext()
