"""Runs one `fit`: starts the workers, answers their messages, and starts them again after a loss.

It runs in the caller of `fit`. All that a later `fit` needs is in the run's folder.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import raylite
from raylite._base.used_modules import HINT, used_modules
from raylite._training import checkpoint_transfer
from raylite._training.checkpoint import Checkpoint
from raylite._training.config import CheckpointConfig, FailureConfig
from raylite._training.location import Location
from raylite._training.values import look_up
from raylite.exceptions import RayError
from raylite.train import _checkpoint_files, _stall_watch
from raylite.train._config import TrainRunContext
from raylite.train._failures import FailurePolicy
from raylite.train._meetings import Meetings, check_epochs
from raylite.train._placement import Placement
from raylite.train._progress import Progress
from raylite.train._rank import Rank, Returned
from raylite.train._result import Result, result_of
from raylite.train._run_folder import RunFolder, read_history
from raylite.train._session import CheckpointWanted, Report
from raylite.train._stall_watch import StallWatch
from raylite.train._worker_group import WorkerGroup
from raylite.train.error import TrainingFailedError, WorkerGroupError
from raylite.util import pickling

if TYPE_CHECKING:
    from raylite.data import Dataset

_PLACING_S = 2.0  # After this, a group that may be smaller asks for one worker less.
_RETURNING_S = 1.0  # Ranks that return this soon after a checkpoint are not restarted to grow.
_UNEVEN_HINT = (
    "Some ranks may have one more row of a dataset than others. If all must have as many, as for "
    "all_gather, give the trainer dataset_config=DataConfig(drop_remainder=True)."
)


class RunSpec(NamedTuple):
    context: TrainRunContext
    function: Callable[[], Any]
    function_name: str
    datasets: dict[str, Callable[[], Dataset] | Dataset]
    location: Location
    first_checkpoint: Checkpoint | None


class _Resize(Exception):
    """Ends the workers, so that another number of them starts."""


def run(spec: RunSpec) -> Result:
    try:
        with ExitStack() as cleanup:
            return _Controller(spec, cleanup).run()
    except WorkerGroupError as error:
        # The controller's frames would keep the run's objects and actors alive, and say nothing.
        failure = WorkerGroupError(str(error), error.worker_failures)
    raise failure


class _Controller:
    def __init__(self, spec: RunSpec, cleanup: ExitStack) -> None:
        self._spec, self._context = spec, spec.context
        self._settings, self._scaling = spec.context.run_config, spec.context.scaling_config
        self._keep = self._settings.checkpoint_config or CheckpointConfig()
        self._policy = FailurePolicy(self._settings.failure_config or FailureConfig())
        self._placement = Placement(self._scaling, bool(spec.datasets))
        self._placement.check_is_possible()
        _stall_watch.first_notice_s()
        self._function = raylite.put(spec.function)
        self._rank_class = self._define_rank()
        self._datasets = {k: v() if callable(v) else v for k, v in spec.datasets.items()}
        self._folder = RunFolder(spec.location, self._keep, cleanup)
        self._progress = Progress(spec.location, self._settings.verbose)
        self._last_metrics: dict[str, Any] = {}
        for record in read_history(spec.location):
            self._progress.plot(record["iteration"], record["metrics"])
        self._resumes = False  # Whether the function has ever asked for a checkpoint.
        self._packed: checkpoint_transfer.PackedFolder | None = None  # The latest checkpoint.
        self._growth_wait_s = self._scaling.elastic_resize_monitor_interval_s
        self._may_grow_at = 0.0
        self._growth: tuple[int, float] | None = None  # The next size, and when to restart.
        self._told: set[str] = set()

    def run(self) -> Result:
        try:
            value = self._run_to_end()
            self._folder.finish(None)
        except BaseException as error:
            text = (str(error) or repr(error)) if isinstance(error, Exception) else None
            with suppress(Exception):  # The first error is the one to see.
                self._folder.finish(text)
            with suppress(Exception):
                self._progress.finish("failed" if text else "stopped", text)
            if isinstance(error, KeyboardInterrupt) and self._folder.entries:
                name = self._spec.location.name
                self._progress.tell(f"To go on, fit again with RunConfig(name={name!r}).")
            raise
        finally:
            with suppress(RayError, RuntimeError):  # The cluster may be gone.
                self._placement.release()
        self._progress.finish("finished", None)
        result = result_of(self._spec.location, self._folder.entries, self._last_metrics)
        result.return_value = value
        return result

    def _run_to_end(self) -> Any:
        size = self._placement.room()
        while True:
            group = WorkerGroup()
            try:
                self._start(group, size)
                return self._train(group)
            except _Resize as resize:
                size = resize.args[0]
            except WorkerGroupError as error:
                self._failed(error)
                size = self._placement.room()
            finally:
                with suppress(RayError, RuntimeError):
                    group.close()

    def _failed(self, error: WorkerGroupError) -> None:
        """Raise the error, unless the run may go on."""
        for callback in self._settings.callbacks or ():
            callback.after_exception(self._context, error.worker_failures)
        text, failures = str(error), error.worker_failures
        if self._datasets and ("EnforceNotMet" in text or _stall_watch.REMEDY in text):
            text += f"\n{_UNEVEN_HINT}"
        first = next(iter(failures.values()))
        if (reason := self._policy.refusal(first, self._placement.has_lost_a_node())) is not None:
            raise WorkerGroupError(f"{text}\n{reason}".rstrip(), failures) from None
        text += "\nThe workers start again."
        if self._folder.entries and not self._resumes:
            text += " Their function has not called get_checkpoint(), so it will not use one."
        self._progress.tell(text)

    def _start(self, group: WorkerGroup, size: int) -> None:
        group.on_tick, self._growth = partial(self._while_placing, time.monotonic()), None
        self._placement.reserve(size)
        self._placement.wait(group.on_tick)
        for rank, bundle in enumerate(self._placement.bundles_by_rank()):
            options = self._placement.actor_options(bundle)
            group.actors.append(self._rank_class.options(**options).remote(rank))
        group.locate()

    def _train(self, group: WorkerGroup) -> Any:
        config = self._context.backend_config
        meetings = Meetings(group, partial(self._checkpoint_for, group))
        backend, watch = config.backend_cls(), StallWatch(group, self._progress.tell)
        group.on_tick = partial(self._while_running, watch, meetings)
        has_own_folder = "working_dir" in (self._settings.worker_runtime_env or {})
        group.set_up(self._spec.location, backend.share_cuda_visible_devices, has_own_folder)
        self._folder.rewind()
        latest = self._folder.entries[-1].name if self._folder.entries else None
        self._progress.started(group.places, self._folder.iteration, latest)
        self._may_grow_at = time.monotonic() + self._growth_wait_s
        nodes = [place.node_id for place in group.places]
        shards = self._context.dataset_config.configure(
            self._datasets, len(group), group.actors, nodes
        )
        backend.on_start(group, config)
        backend.on_training_start(group, config)
        watch.note_progress(is_report=False)
        for rank, actor in enumerate(group.actors):
            begun = actor.begin.remote(self._function, config.train_func_context, shards[rank])
            group.expect(rank, begun)
        try:
            value = self._serve(group, watch, meetings)
        except WorkerGroupError as error:
            if watch.diagnosis is None:
                raise
            text = f"{error}\nBefore that: {watch.diagnosis}"
            raise WorkerGroupError(text, error.worker_failures) from None
        group.finish(partial(backend.on_shutdown, group, config))
        return value

    def _while_placing(self, since: float) -> None:
        self._progress.refresh()
        size, least = self._placement.size, self._scaling.min_workers
        if size == least or self._placement.is_placed():
            return
        if (room := self._placement.room()) < size:
            raise _Resize(room)
        if time.monotonic() - since > _PLACING_S:  # Room that only seems free must not tempt again.
            self._growth_wait_s = 2 * self._growth_wait_s + 10 * _PLACING_S
            raise _Resize(size - 1)

    def _while_running(self, watch: StallWatch, meetings: Meetings) -> None:
        self._progress.refresh()
        self._grow_if_due(time.monotonic())
        if self._placement.has_lost_its_spare_cpu():
            self._progress.tell("A lost node has left the datasets no CPU. The workers restart.")
            raise _Resize(self._placement.room())
        watch.look(meetings.activities)

    def _serve(self, group: WorkerGroup, watch: StallWatch, meetings: Meetings) -> Any:
        """Answer the ranks until all have returned, and return rank 0's value."""
        while not isinstance((messages := meetings.gather(self._folder.iteration))[0], Returned):
            call, payloads = messages[0].call, [message.payload for message in messages]
            if call == "report":
                self._grow_if_due(math.inf)
                self._report(group, meetings, payloads)
            else:
                meetings.answer([payloads] * len(group))
            watch.note_progress(is_report=call == "report")
        ref = messages[0].value
        return None if ref is None else _reading(group, raylite.get, ref)

    def _report(self, group: WorkerGroup, meetings: Meetings, reports: list[Report]) -> None:
        check_epochs(reports)
        metrics = [pickling.loads(report.metrics) for report in reports]
        senders: dict[tuple[str, str], int] = {}  # One for each folder, which ranks may share.
        for rank, report in enumerate(reports):
            if report.folder is not None:
                senders.setdefault((group.places[rank].node_id, report.folder), rank)
        self._folder.add_report(metrics[0])
        self._last_metrics, checkpoint, iteration = metrics[0], None, self._folder.iteration
        if senders:
            meetings.answer([rank in senders.values() for rank in range(len(group))])
            files = [message.payload for message in meetings.gather(iteration)]
            write = partial(_checkpoint_files.join, {r: files[r] for r in senders.values()})
            name = next((report.name for report in reports if report.name), None)
            checkpoint = _reading(group, self._folder.add_checkpoint, write, name, metrics[0])
            self._checkpoint_added(checkpoint, metrics[0])
            if any(report.deletes and report.folder for report in reports):
                meetings.answer([True] * len(group))
                meetings.gather(iteration)
        room = self._room_to_grow() if senders else 0
        meetings.answer([None] * len(group))
        self._progress.reported(iteration, metrics[0], checkpoint and self._folder.entries[-1].name)
        for callback in self._settings.callbacks or ():
            callback.after_report(self._context, metrics, checkpoint)
        if room > len(group):
            self._growth = room, time.monotonic() + _RETURNING_S

    def _grow_if_due(self, now: float) -> None:
        if self._growth is not None and now >= self._growth[1]:
            self._progress.tell(f"There is room for {self._growth[0]} workers.", is_trouble=False)
            raise _Resize(self._growth[0])

    def _checkpoint_added(self, checkpoint: Checkpoint, metrics: dict[str, Any]) -> None:
        self._packed = None
        if self._resumes:
            self._policy.note_progress()
        score = self._keep.checkpoint_score_attribute
        if score and look_up(metrics, score) is None:
            self._tell_once(
                "score",
                f"A checkpoint came without {score!r}, its checkpoint_score_attribute, so it ranks "
                f"last. Rank 0 reported {', '.join(map(repr, metrics)) or 'nothing'}.",
            )
        if "copies" not in self._told and _checkpoint_files.has_versions(checkpoint):
            self._tell_once(
                "copies",
                "Ranks have reported different files of one name, so each version is stored. If "
                "one would do, as for a model under DDP, report a checkpoint on rank 0 only.",
            )

    def _tell_once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._progress.tell(text)

    def _room_to_grow(self) -> int:
        """A function that never asks for a checkpoint would start from scratch, so it stays."""
        is_full = self._placement.size >= self._scaling.max_workers
        if is_full or not self._resumes or time.monotonic() < self._may_grow_at:
            return 0
        return self._placement.room()

    def _checkpoint_for(self, group: WorkerGroup, rank: int, wanted: CheckpointWanted) -> Any:
        self._resumes, entries = True, self._folder.entries
        iteration, checkpoint = 0, self._spec.first_checkpoint
        if entries:
            iteration = entries[-1].iteration
            checkpoint = Checkpoint(self._spec.location / entries[-1].name)
        if checkpoint is None or iteration == wanted.has:
            return None
        node = group.places[rank].node_id
        group.used_scratch[node] = group.infos[rank].scratch
        if checkpoint._location.is_local and node == raylite.get_runtime_context().get_node_id():
            return iteration, checkpoint._existing().path
        if self._packed is None:
            with checkpoint.as_directory() as folder:
                self._packed = checkpoint_transfer.pack(folder)
        return iteration, self._packed

    def _define_rank(self) -> Any:
        """Name the actors after the function, and list what their fork server may preload."""
        data = ["raylite.data"] if self._spec.datasets else []
        imports = [
            *used_modules(self._spec.function),
            *self._context.backend_config._imports,
            *data,
        ]
        named = type(self._spec.function_name, (Rank,), {HINT: imports, "__module__": __name__})
        runtime_env = self._settings.worker_runtime_env
        return raylite.remote(max_concurrency=2, runtime_env=runtime_env or None)(named)


def _reading(group: WorkerGroup, read: Callable[..., Any], *arguments: Any) -> Any:
    """Call something that gets the ranks' objects, which are lost with their node."""
    try:
        return read(*arguments)
    except RayError as error:
        group.check_is_alive()
        raise TrainingFailedError(f"What a worker sent could not be read: {error}") from error
