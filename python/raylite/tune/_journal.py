"""The file from which an experiment is restored. docs/tune.md describes its format.

After the header, each line is a JSON list of events that took effect together. A line counts only
once its newline is written, so a driver that is killed at any moment leaves a consistent prefix.
A power cut may also leave zeros for unsynced blocks. The journal ends before a line with a zero.
"""

from __future__ import annotations

import json
import os
import shutil
import time
import warnings
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from raylite._base import durable
from raylite._training import storage
from raylite._training.location import Location
from raylite._training.values import to_json
from raylite.tune._trial_folder import TO_RESTORE
from raylite.tune.error import TuneError

FILE_NAME = "journal.jsonl"
VERSION = 1
_FORMAT = "raylite-tune"
_STATUSES = "PENDING", "RUNNING", "PAUSED", "TERMINATED", "ERROR"
# The fields that readers rely on, and their types, by kind of event.
_FIELDS: dict[str, dict[str, Any]] = {
    "start": {"trainable": str, "metric": object, "mode": object, "seed": object, "prefix": str},
    "trial": {
        **dict.fromkeys(("id", "name", "folder", "tag"), str),
        "variables": dict,
        "config": object,
    },
    "status": {"id": str, "status": str, "failures": int},
    "result": {"id": str, "result": dict},
    "checkpoint": {"id": str, "folder": str, "dropped": list},
    "config": {"id": str, "config": object},
    "restart": {"id": str},
    "synced": {"before": (float, int)},
}
_OPTIONAL: dict[str, dict[str, Any]] = {"checkpoint": {"result": dict}, "status": {"error": str}}

Event = dict[str, Any]


def exists(folder: Location) -> bool:
    return (folder / FILE_NAME).is_file()


def spare_name() -> str:
    """Return a name for a journal that is set aside."""
    return f"journal-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{os.urandom(2).hex()}.jsonl"


def read(folder: Location) -> Iterator[Event]:
    """Yield the events so far. The experiment may be running."""
    path = folder / FILE_NAME
    with path.open() as file:
        _check_header(file.readline(), str(path))
        has_started = False
        for line_number, line in enumerate(file, 2):
            if not _is_whole(line):
                break
            try:
                events = json.loads(line)
                _check_events(events)
            except (ValueError, RecursionError) as error:
                raise TuneError(
                    f"Line {line_number} of {path} is damaged: {error}. To go on from before it, "
                    "delete that line and those after it."
                ) from None
            has_started = has_started or any(each["event"] == "start" for each in events[:1])
            if not has_started:
                break
            yield from events
    if not has_started:
        raise TuneError(
            f"{path} is damaged: its second line is not the start of an experiment. Restore a "
            "backup, or start a new experiment."
        )


class Journal:
    """The right to write an experiment's folder, which one driver has at a time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.path = os.path.join(folder, FILE_NAME)
        self._file = self._lock = -1
        try:
            with storage.writing(folder):
                os.makedirs(folder, exist_ok=True)
            self._lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise TuneError(
                f"The experiment's folder cannot be made: {str(error).rstrip('.')}. Give another "
                "storage_path."
            ) from error
        if not storage.take_lock(self._lock):
            self.close()
            raise TuneError(
                f"Another program is running the experiment in {folder}. Wait for that, or give "
                "this one another name."
            )

    def set_aside(self) -> str | None:
        """Rename the journal of an earlier experiment in this folder, and return its new path."""
        if not os.path.exists(self.path):
            return None
        path = self._spare_path()
        with storage.writing(self._folder):
            os.rename(self.path, path)
            durable.sync([self._folder])  # Before the earlier settings.pkl is replaced.
        return path

    def create(self, first: Event) -> None:
        header = {"format": _FORMAT, "version": VERSION}
        with storage.writing(self._folder):
            with storage.replacing(self.path) as file:
                file.write(f"{to_json(header)}\n{to_json([first])}\n".encode())
            durable.sync(durable.parents(self._folder))
        self._file = os.open(self.path, os.O_RDWR | os.O_APPEND)

    def reopen(self) -> None:
        """Cut off what `read` leaves out, and append from there."""
        with storage.writing(self._folder, TO_RESTORE), open(self.path, "r+b") as file:
            end = sum(map(len, takewhile(_is_whole, file)))
            if file.readline():  # Zeros in the middle may also be a fault of the disk.
                copy = shutil.copyfile(self.path, self._spare_path())
                warnings.warn(
                    f"{self.path} has zeros in it, as a power cut can leave them. The experiment "
                    f"goes on from the line before. The later lines are kept in {copy}.",
                    stacklevel=1,
                )
            file.truncate(end)
            # Without this sync, a power cut could bring the old tail back between new lines.
            durable.sync([self.path])
        self._file = os.open(self.path, os.O_RDWR | os.O_APPEND)

    def append(self, events: list[Event]) -> None:
        data = memoryview(f"{to_json(events)}\n".encode())
        try:
            with storage.writing(self._folder, TO_RESTORE):
                while data:
                    data = data[os.write(self._file, data) :]
        except BaseException:
            os.close(self._file)  # Nothing may follow half a line.
            self._file = -1
            raise

    @property
    def is_open(self) -> bool:
        return self._file >= 0

    def close(self) -> None:
        if self._lock >= 0:
            storage.release_lock(self._lock)
        for fd in (self._file, self._lock):
            if fd >= 0:
                os.close(fd)
        self._file = self._lock = -1

    def _spare_path(self) -> str:
        return os.path.join(self._folder, spare_name())


def _is_whole(line: bytes) -> bool:
    return line.endswith(b"\n") and b"\0" not in line


def _check_events(events: Any) -> None:
    if type(events) is not list or not all(
        type(each) is dict and type(each.get("event")) is str for each in events
    ):
        raise ValueError("it is not a list of events")
    for event in events:
        kind = event["event"]
        optional = {"id": str, **_OPTIONAL.get(kind, {})}
        present = {key: wanted for key, wanted in optional.items() if key in event}
        for key, wanted in {"time": (float, int), **present, **_FIELDS.get(kind, {})}.items():
            if not (key in event and isinstance(event[key], wanted)):
                raise ValueError(f"its {kind} event has no valid {key!r}")
        if kind == "status" and event["status"] not in _STATUSES:
            raise ValueError(f"there is no status {event['status']!r}")
        if kind == "checkpoint" and not all(type(each) is str for each in event["dropped"]):
            raise ValueError("its checkpoint event drops what is no folder")


def _check_header(line: bytes, path: str) -> None:
    try:
        header = json.loads(line)
        version = int(header["version"]) if header["format"] == _FORMAT else None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        version = None
    if version is None:
        raise TuneError(f"{path} is not the journal of an experiment. Check the path.")
    if version > VERSION:
        raise TuneError(
            f"{path} has format version {version}, and this raylite reads up to {VERSION}. "
            "Upgrade raylite."
        )
