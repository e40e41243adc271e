"""A run's folder: its checkpoints, the manifest that lists them, and its metrics.

A checkpoint counts only once the manifest lists it, which is after its files are durable. Before a
folder is written or deleted, the manifest names it under `discard`. So after a crash it is known
which folders are leftovers, and no other is ever deleted.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from raylite._base.durable import parents, sync
from raylite._base.notices import say
from raylite._training import storage, tensorboard
from raylite._training.checkpoint import Checkpoint
from raylite._training.config import CheckpointConfig
from raylite._training.location import Location, NotFoundError
from raylite._training.result import SavedCheckpoint, checkpoints_to_drop
from raylite._training.values import as_plain, flatten_dict, to_json
from raylite.train.error import TrainingFailedError

VERSION = 1
MANIFEST = "train-run.json"
_METRICS_FILE = re.compile(r"metrics-(\d+)\.jsonl")
_TO_MOVE = "RunConfig(storage_path=...) chooses where runs are kept."


class Entry(NamedTuple):
    name: str
    iteration: int  # How many reports the run had made with this one.
    metrics: dict[str, Any]


def read_manifest(location: Location) -> dict[str, Any]:
    try:
        with (location / MANIFEST).open() as file:
            manifest: dict[str, Any] = json.load(file)
        if (version := manifest["version"]) != VERSION:
            raise TrainingFailedError(
                f"The run in {location} has format {version}, and this raylite reads {VERSION}. "
                "Upgrade raylite, or give this run another name."
            )
        entries = manifest["checkpoints"] = [Entry(**each) for each in manifest["checkpoints"]]
        for name in [*manifest["discard"], *(entry.name for entry in entries)]:
            if "/" in name or name in ("", ".", ".."):
                raise ValueError(f"{name!r} is no folder's name")
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"{location} is not a run's folder: it has no {MANIFEST}.") from None
    except (ValueError, LookupError, TypeError) as error:
        raise TrainingFailedError(
            f"{location / MANIFEST} is damaged ({error!r}). Start a run under another name, and "
            "give it one of this folder's checkpoints as resume_from_checkpoint."
        ) from None
    return manifest


def read_history(location: Location) -> list[dict[str, Any]]:
    """Return each report's record. One that was made again after a restart is its last version."""
    history: list[dict[str, Any]] = []
    for _, name in _metrics_files(location):
        with (location / name).open() as file:
            for line in file:
                with suppress(ValueError):  # A driver was killed in the middle of this line.
                    record = json.loads(line)
                    while history and history[-1]["iteration"] >= record["iteration"]:
                        history.pop()
                    history.append(record)
    return history


def _metrics_files(location: Location) -> list[tuple[int, str]]:
    return sorted((int(m[1]), m[0]) for m in map(_METRICS_FILE.fullmatch, location.names()) if m)


def saved_checkpoints(location: Location, entries: list[Entry]) -> list[SavedCheckpoint]:
    return [SavedCheckpoint(Checkpoint(location / each.name), each.metrics) for each in entries]


class RunFolder:
    """Opens a run for writing, and goes on with the one that is there."""

    def __init__(self, location: Location, keep: CheckpointConfig, cleanup: ExitStack) -> None:
        self.location = location
        self.entries: list[Entry] = []  # The latest is last.
        self._keep = keep
        self._driver = os.urandom(8).hex()
        self._has_written = False
        if location.is_local:
            self._local = location.path
            self._lock(cleanup)
        else:
            location.make_folder()
            self._local = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="train_"))
        self._discard: set[str] = set()  # Folders that may exist, and are to be deleted.
        with suppress(NotFoundError):
            manifest = read_manifest(location)
            self.entries, self._discard = manifest["checkpoints"], set(manifest["discard"])
        while self.entries and not (location / self.entries[-1].name).is_folder():
            say(f"The checkpoint {location / self.entries.pop().name} has been deleted.")
        self._commit()
        self.iteration = 0
        self.rewind()
        number = max(_metrics_files(location), default=(-1, ""))[0] + 1
        self._log_names = f"metrics-{number}.jsonl", f"events.out.tfevents.{number:06d}.train"
        self._logs = [
            cleanup.enter_context(open(os.path.join(self._local, name), "wb", 0))  # noqa: SIM115
            for name in self._log_names
        ]

    def rewind(self) -> None:
        """Number the next report as the one after the latest checkpoint."""
        self.iteration = self.entries[-1].iteration if self.entries else 0

    def add_report(self, metrics: dict[str, Any]) -> None:
        self.iteration += 1
        now, plain = time.time(), as_plain(metrics)
        line = to_json({"iteration": self.iteration, "time": now, "metrics": plain}) + "\n"
        summary = tensorboard.scalar_summary(flatten_dict(plain))
        events = tensorboard.summary_records(summary, self.iteration, now, not self._logs[1].tell())
        with storage.writing(self._local, _TO_MOVE):
            for file, data in zip(self._logs, (line.encode(), events), strict=True):
                while data:
                    data = data[file.write(data) :]

    def add_checkpoint(
        self, write: Callable[[str], None], name: str | None, metrics: dict[str, Any]
    ) -> Checkpoint:
        """Keep what `write(folder)` makes as the checkpoint of the last report."""
        is_replacing = any(entry.name == name for entry in self.entries)
        if name is not None and not is_replacing and self._has(name):
            raise TrainingFailedError(
                f"{self.location / name} exists, and is not one of this run's checkpoints. Move "
                "it, or give report() another checkpoint_dir_name."
            )
        self._save_logs()
        if is_replacing:  # The run has the new one under a spare name while the old one makes way.
            self._publish(write, Entry(spare := self._free_name(), self.iteration, metrics), name)
            self._publish(write, Entry(str(name), self.iteration, metrics), spare)
        else:
            self._publish(write, Entry(name or self._free_name(), self.iteration, metrics), None)
        return Checkpoint(self.location / self.entries[-1].name)

    def finish(self, error: str | None) -> None:
        self._save_logs()
        self._commit(error)

    def _publish(self, write: Callable[[str], None], entry: Entry, replaced: str | None) -> None:
        target = self.location / entry.name
        with storage.writing(self._local, _TO_MOVE if target.is_local else storage.TO_MOVE_TEMP):
            staged = storage.stage_checkpoint(self._local)
            try:
                write(staged)
                self._discard.add(entry.name)
                self._write_manifest()
                if target.is_local:
                    storage.publish_checkpoint(staged, target.path)
                else:
                    target.upload(staged)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
        entries = [*(each for each in self.entries if each.name != replaced), entry]
        *earlier, latest = saved = saved_checkpoints(self.location, entries)
        dropped = {each.checkpoint for each in checkpoints_to_drop(earlier, latest, self._keep)}
        kept = [e for e, its in zip(entries, saved, strict=True) if its.checkpoint not in dropped]
        self._discard.update(each.name for each in self.entries)
        self.entries = kept
        self._commit()

    def _commit(self, error: str | None = None) -> None:
        self._discard -= {entry.name for entry in self.entries}
        self._write_manifest(error)
        for name in sorted(self._discard):
            if self.location.is_local:
                shutil.rmtree((self.location / name).path, ignore_errors=True)
            else:
                (self.location / name).remove()
            self._discard.remove(name)

    def _write_manifest(self, error: str | None = None) -> None:
        # A store has no locks, so there the driver that came last takes the run over.
        is_shared = self._has_written and not self.location.is_local
        if is_shared and read_manifest(self.location)["driver"] != self._driver:
            raise self._taken()
        manifest = {
            "version": VERSION,
            "driver": self._driver,
            "checkpoints": [entry._asdict() for entry in self.entries],
            "discard": sorted(self._discard),
            "error": error,
        }
        (self.location / MANIFEST).write(to_json(manifest).encode())
        self._has_written = True

    def _save_logs(self) -> None:
        for name, log in zip(self._log_names, self._logs, strict=True):
            if not self.location.is_local:
                with open(log.name, "rb") as file:
                    (self.location / name).upload_file(file, log.tell(), is_atomic=True)
        if self.location.is_local:
            sync([self._logs[0].name])

    def _has(self, name: str) -> bool:
        path = self.location / name
        return os.path.lexists(path.path) if path.is_local else path.is_folder() or path.is_file()

    def _free_name(self) -> str:
        name = f"checkpoint_{self.iteration:06d}"
        while self._has(name):
            name += "_"
        return name

    def _lock(self, cleanup: ExitStack) -> None:
        try:
            os.makedirs(self._local, exist_ok=True)
            lock = os.open(self._local, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise TrainingFailedError(
                f"The run's folder cannot be made: {error}. {_TO_MOVE}"
            ) from None
        cleanup.callback(os.close, lock)
        if not storage.take_lock(lock):
            raise self._taken()
        cleanup.callback(storage.release_lock, lock)
        sync(parents(self._local))
        shutil.rmtree(os.path.join(self._local, storage.STAGING_FOLDER), ignore_errors=True)

    def _taken(self) -> TrainingFailedError:
        return TrainingFailedError(
            f"Another program is running the run in {self.location}. Wait for that, or give this "
            "one another name."
        )
