"""One experiment while it runs: its settings, its folder and the source of its trials."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import raylite
from raylite._base.used_modules import HINT, used_modules
from raylite._base.validators import refused
from raylite._training.checkpoint import Checkpoint
from raylite._training.checkpoint_transfer import PackedFolder, pack
from raylite._training.checks import seconds
from raylite._training.config import CheckpointConfig, FailureConfig, RunConfig
from raylite._training.location import Location, without_credentials
from raylite._training.storage import copy_tree, stage_checkpoint, writing
from raylite._training.values import brief
from raylite.experimental import internal_kv
from raylite.tune import _pickles, _wrappers, registry
from raylite.tune._config import ResumeConfig, TuneConfig
from raylite.tune._journal import Event, Journal
from raylite.tune._logs import TrialLogs
from raylite.tune._mirror import Mirror, working_folder
from raylite.tune._recorder import Recorder
from raylite.tune._suggestions import Suggestions, search_algorithm, suggestions_for
from raylite.tune._syncer import Syncer
from raylite.tune._trial_actor import TrainableSpec, TrialActor
from raylite.tune._trial_folder import TO_MOVE_SESSION
from raylite.tune.resources import PlacementGroupFactory
from raylite.tune.search import BasicVariantGenerator, _space
from raylite.tune.search.sample import _seed_from
from raylite.tune.stopper import _as_stopper
from raylite.tune.trainable import can_save, is_class
from raylite.tune.trial import Trial, _inside, _TrialList

KV_NAMESPACE = "tune"
_TAG_CHARACTERS = 100


@dataclass
class ExperimentSpec:
    """The arguments of `Tuner` or `run`, in one form."""

    trainable: Any
    space: dict[str, Any]
    tune: TuneConfig
    run: RunConfig
    location: Location
    resume: ResumeConfig | None = None
    first_checkpoint: Checkpoint | None = None
    saves_at_end_by_default: bool = False


def location_for(trainable: Any, run: RunConfig) -> Location:
    storage = run._storage()
    if run.name is not None:
        return storage / run.name
    name = f"{_safe(registry._name_of(trainable))}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    return storage / (f"{name}_{os.urandom(2).hex()}" if (storage / name).is_folder() else name)


class ExperimentState:
    folder: str  # The local one, which the driver writes.
    mirror: Mirror | None = None
    recorder: Recorder
    syncer: Syncer
    suggestions: Suggestions
    actor_class: Any

    def __init__(self, spec: ExperimentSpec) -> None:
        """Check the spec. Nothing is written or started yet."""
        self.spec = spec
        self.location = spec.location
        self.settings = {
            "param_space": spec.space,
            "tune_config": spec.tune,
            "run_config": spec.run,
        }
        self.name = self.location.name
        self.trainable_name = registry._name_of(spec.trainable)
        self.actor_name = _safe(self.trainable_name)  # Labels the trials' processes and output.
        self.trainable = registry._resolve(spec.trainable)
        self.stopper = _as_stopper(spec.run.stop)
        self.search = search_algorithm(spec.tune)
        for_trainers = refused("Give it to the trainer's RunConfig, or runtime_env to init().", {})
        for_trainers("worker_runtime_env", spec.run.worker_runtime_env)
        self.failures = spec.run.failure_config or FailureConfig()
        self.checkpoints = spec.run.checkpoint_config or CheckpointConfig()
        self.is_class = is_class(self.trainable)
        self.can_save = self.is_class and can_save(self.trainable)
        self.saves_at_end = self.checkpoints.checkpoint_at_end
        if (self.saves_at_end or self.checkpoints.checkpoint_frequency) and not self.can_save:
            remedy = "Define save_checkpoint() and load_checkpoint()."
            raise ValueError(
                f"checkpoint_frequency and checkpoint_at_end cannot make {self.trainable_name} "
                f"save. {remedy if self.is_class else 'Call tune.report(metrics, checkpoint=...).'}"
            )
        if self.saves_at_end is None:
            self.saves_at_end = spec.saves_at_end_by_default
        budget = spec.tune.time_budget_s
        self.budget_s = None if budget is None else seconds("time_budget_s", budget)
        self.codec = _pickles.Codec(spec.space)
        self.trials: list[Trial] = []
        self.is_stopped = False
        self.trainable_spec: raylite.ObjectRef[TrainableSpec] | None = None
        self.started = time.monotonic()
        self._journal: Journal | None = None
        self._folders: set[str] = set()
        self._earlier_names: set[str] = set()  # What the experiment's folder had before this run.
        self._logs: dict[Trial, TrialLogs] = {}

    def open(self, trials: _TrialList) -> None:
        """Put the trainable in the object store, and lock the experiment's folder."""
        spec, context = self.spec, raylite.get_runtime_context()
        self.folder = working_folder(self.location)
        self.trainable_spec = raylite.put(
            TrainableSpec(
                self.trainable,
                not self.is_class and registry._takes_reporter(self.trainable),
                registry._env_creators,
                spec.run._log_files(),
                os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0" and not context.is_local_mode(),
                _working_directory() or self.folder,
            )
        )
        named = type(self.actor_name, (TrialActor,), {HINT: used_modules(self.trainable)})
        self.actor_class = raylite.remote(lends_cpus=True)(named)
        self._journal = Journal(self.folder)
        if not self.location.is_local:
            self.mirror = Mirror(self.folder, self.location)
            self.mirror.open(is_resumed=spec.resume is not None)
        self._earlier_names = set(self.location.names())
        self.syncer = Syncer(self.folder, self.mirror)
        self.recorder = Recorder(self._journal, self.syncer, trials, self.codec)

    def start_journal(self) -> str | None:
        """Start the journal. If the folder had a journal, return that one's new path."""
        assert self._journal is not None
        seed = self.search._seed if isinstance(self.search, BasicVariantGenerator) else None
        start = {"seed": _seed_from(seed), "prefix": os.urandom(3).hex()[:5]}
        earlier = self.mirror.set_journal_aside() if self.mirror else self._journal.set_aside()
        _pickles.save_settings(self.folder, self.settings)  # Before the searcher has any state.
        self.apply_start_event(start)
        self._journal.create({"event": "start", "time": time.time(), **self._summary(), **start})
        if self.mirror is not None:
            self.mirror.upload(
                [os.path.join(self.folder, _pickles.SETTINGS_FILE), self._journal.path]
            )
        return earlier

    def apply_start_event(self, event: Event) -> None:
        spec, seed = self.spec, event["seed"]
        self._prefix = event["prefix"]
        what = self.trainable_name, spec.space, spec.tune, spec.run.stop
        self.suggestions = suggestions_for(
            self.search, *what, self.folder, seed, self.syncer.journal
        )

    def continue_journal(self) -> None:
        assert self._journal is not None
        self._journal.reopen()
        self.recorder.note("resume", **self._summary())

    def announce(self) -> None:
        """Say where the journal is, for tools that show the cluster's experiments."""
        where = {"name": self.name, "node_id": raylite.get_runtime_context().get_node_id()}
        key = os.fsencode(str(self.location))
        internal_kv._internal_kv_put(key, json.dumps(where), namespace=KV_NAMESPACE)

    @property
    def is_exhausted(self) -> bool:
        total = self.suggestions.total
        return self.is_stopped or (total is not None and len(self.trials) >= total)

    def must_stop(self) -> str | None:
        """Return the reason, if all trials are to stop."""
        if self.budget_s is not None and time.monotonic() - self.started >= self.budget_s:
            return f"its time budget of {self.budget_s:g} s is spent"
        return "its stopper says so" if self.stopper.stop_all() else None

    @without_credentials()  # The searcher is saved in here.
    def new_trial(self) -> Trial | None:
        number = len(self.trials)
        trial_id = f"{self._prefix}_{number:05d}"
        trial = None if self.is_exhausted else self.suggestions.next(number, trial_id)
        if trial is None:
            return None
        values = ",".join(
            f"{_safe(name.rpartition('/')[2])}={_safe(brief(value)[:_TAG_CHARACTERS])}"
            for name, value in trial.evaluated_params.items()
        )
        tag = trial.experiment_tag.replace("/", "_")  # Only a SearchAlgorithm's trial has one.
        trial.experiment_tag = tag or (f"{number}_{values}" if values else str(number))
        tune = self.spec.tune
        if tune.trial_name_creator is not None:
            trial._name = str(tune.trial_name_creator(trial))
        name = f"{_safe(str(trial))[:_TAG_CHARACTERS]}_{trial.experiment_tag[:_TAG_CHARACTERS]}"
        if tune.trial_dirname_creator is not None:
            name = str(tune.trial_dirname_creator(trial))
        with_id = f"{name}_{trial.trial_id}"
        names = chain((name, with_id), (f"{with_id}_{each}" for each in count(2)))
        trial._place(self.location, next(filter(self._is_free, names)), self.folder)
        self.recorder.add_trial(trial).update(self.suggestions.details)
        return trial

    def _is_free(self, name: str) -> bool:
        """Return whether no trial has the folder of that name, in this run or an earlier one."""
        folder = _inside(self.location, name)
        if name in self._earlier_names and not (folder.is_local and not folder.names()):
            return False
        return folder.path not in self._folders

    def adopt(self, trial: Trial, replayed: Event | None = None) -> None:
        """Add a trial once it is in the journal. In a restore, `replayed` is its event."""
        trial._log_sync = self.syncer.logs
        self.suggestions.on_added(len(self.trials), trial, replayed)
        self.trials.append(trial)
        self._folders.add(trial.path)

    def check_space_is_usable(self) -> None:
        for path, value in _space.constants(self.spec.space):
            if isinstance(value, _pickles.Expired):
                raise ValueError(
                    f"param_space has a ref or an actor of an earlier session at "
                    f"{_space.name_of(path)}. Pass param_space to Tuner.restore(), with new ones."
                )

    def copy_checkpoint(self, checkpoint: Checkpoint, target: str) -> None:
        """Copy one of the experiment's checkpoints to a local folder."""
        if self.mirror is None:
            copy_tree(checkpoint.path, target, may_link=True)
        else:
            self.mirror.fetch_checkpoint(checkpoint._location, target)

    def pack_checkpoint(self, trial: Trial) -> PackedFolder | None:
        """Read the checkpoint from which a trial is to go on, if there is one."""
        if (checkpoint := trial.checkpoint or self.spec.first_checkpoint) is None:
            return None
        if self.mirror is None or checkpoint._location.is_local:
            with checkpoint.as_directory() as folder:
                return pack(folder)
        staged = stage_checkpoint(trial.local_path)
        try:
            with writing(trial.local_path, TO_MOVE_SESSION):
                self.copy_checkpoint(checkpoint, staged)
            return pack(staged)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def needs_of(self, trial: Trial) -> PlacementGroupFactory:
        if trial.placement_group_factory is None:
            trial.placement_group_factory = _wrappers.needs(self.trainable, trial.config)
        return trial.placement_group_factory

    def logs_of(self, trial: Trial) -> TrialLogs:
        """They are kept while the trial is paused, so that it resumes without reading them."""
        if trial not in self._logs:
            self._logs[trial] = TrialLogs(trial)
        return self._logs[trial]

    def finish_logs(self, trial: Trial) -> None:
        if (logs := self._logs.pop(trial, None)) is not None:
            logs.complete_table()

    def close(self, how: str) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._release_references)
            if self._journal is None:
                return
            cleanup.callback(self._journal.close)
            if self.mirror is not None:
                cleanup.callback(self.mirror.close)
            if hasattr(self, "syncer"):  # The system may have refused to start its threads.
                cleanup.callback(self.syncer.close)
            if self._journal.is_open:
                self.recorder.roll_back()
                for trial in list(self._logs):
                    self.finish_logs(trial)
                self.syncer.logs.flush()  # A restore trusts the logs from before an `end`.
                self.recorder.note("end", how=how)
                self.recorder.commit()

    def _release_references(self) -> None:
        self.trainable_spec = self.actor_class = None
        for trial in self.trials:
            vars(trial).pop("_log_sync", None)

    def _summary(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable_name,
            "metric": self.spec.tune.metric,
            "mode": self.spec.tune.mode,
            "total": self.suggestions.expected,
        }


def _working_directory() -> str | None:
    with suppress(FileNotFoundError):  # The working directory has been deleted.
        return os.getcwd()
    return None


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", text)
