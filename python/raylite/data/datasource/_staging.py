"""Makes the files of a write appear together, and only once all its tasks have succeeded.

Each attempt of a task writes files with fresh names in one hidden folder, which readers skip, and
returns those names. The driver moves the files of the attempts that succeeded into place and then
deletes the hidden folder, with whatever killed attempts have left. Only the driver makes that
folder, so a task that outlives a failed write cannot bring it back.
"""

from __future__ import annotations

import os
import posixpath
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.fs

from raylite._base.durable import sync
from raylite._training.location import Location
from raylite.data.datasource import _paths

_PREFIX = ".unfinished-"
_FOLDERLESS = ("s3", "gcs")  # There, making a folder only takes requests and permissions.


class Staging:
    def __init__(self, target: Location) -> None:
        self._target = target = target.at(posixpath.normpath(target.path))
        self._filesystem = target.arrow_filesystem()
        self.write_id = f"{time.time_ns():x}{os.urandom(4).hex()}"  # Later writes sort later.
        self._folder = posixpath.join(target.path, _PREFIX + self.write_id)
        self._is_new = False

    def is_target_used(self) -> bool:
        """Tell whether the target holds anything but unfinished writes."""
        return any(not info.base_name.startswith(_PREFIX) for info in self._list(self._target.path))

    def begin(self, may_create: bool) -> None:
        info = self._filesystem.get_file_info(self._target.path)
        if info.is_file:
            raise NotADirectoryError("It is a file. Name a folder for the dataset's files.")
        self._is_new = info.type == pa.fs.FileType.NotFound
        if self._is_new and not may_create and self._target.is_local:
            raise FileNotFoundError("It does not exist. Make it, or pass try_create_dir=True.")
        self._make(self._folder)

    def fresh_path(self, name: str) -> str:
        """The path ends like `name`, since Arrow chooses the compression by the extension."""
        return f"{self._folder}/{os.urandom(8).hex()}-{posixpath.basename(name)[-48:]}"

    def has_files(self) -> bool:
        return bool(self._list(self._folder))

    def commit(self, moves: list[tuple[str, str]], is_replacing: bool) -> None:
        """Move each staged path to its final path. After an error, move them all back."""
        root = self._target.path
        finals = Counter(final for _, final in moves)
        if twice := [final for final, count in finals.items() if count > 1]:
            raise ValueError(f"Two tasks chose the name {twice[0]}. Put task_index in the name.")
        taken = [info.path for info in self._filesystem.get_file_info(list(finals)) if info.is_file]
        if taken and not is_replacing:
            raise FileExistsError(
                f"{taken[0]} exists. Put write_uuid in the name, or pass mode='overwrite'."
            )
        folders = {folder for final in finals for folder in _folders_between(root, final)}
        done: list[tuple[str, str]] = []

        def move(pair: tuple[str, str]) -> None:
            self._filesystem.move(*pair)
            done.append(pair)

        try:
            _paths.each(move, [(path, self.fresh_path(path)) for path in taken], self._target)
            for folder in sorted(folders):
                self._make(folder)
            _paths.each(move, moves, self._target)
            if is_replacing and not self._is_new and self._target.is_local:
                sync([root, *folders, *finals])  # The old files go only once these are safe.
        except BaseException:
            # If this fails too, the hidden folder may hold old files, and so it must stay.
            folder, self._folder = self._folder, ""
            for source, destination in reversed(done):
                self._filesystem.move(destination, source)
            self._folder = folder
            raise
        self._is_new &= not moves
        if is_replacing:
            self._delete_all_but(root, set(finals), folders)
        self.end()

    def end(self) -> None:
        """Delete the hidden folder, and the target if it was made for nothing."""
        if not self._folder:
            return
        for is_last in (False, False, True):  # A cancelled task may add a file meanwhile.
            with suppress(FileNotFoundError if is_last else OSError):
                self._filesystem.delete_dir(self._folder)
                break
        if self._is_new and self._target.is_local:
            with suppress(OSError):  # It has another write's files.
                os.rmdir(self._target.path)

    def _delete_all_but(self, folder: str, files: set[str], folders: set[str]) -> None:
        def delete(info: Any) -> None:
            path = posixpath.join(folder, info.base_name)
            if path in folders:
                self._delete_all_but(path, files, folders)
            elif path in files or path == self._folder:
                return
            elif info.is_file or (self._target.is_local and os.path.islink(path)):
                self._filesystem.delete_file(path)
            else:
                self._filesystem.delete_dir(path)

        _paths.each(delete, self._list(folder), self._target)

    def _list(self, folder: str) -> Any:
        return self._filesystem.get_file_info(pa.fs.FileSelector(folder, allow_not_found=True))

    def _make(self, folder: str) -> None:
        if self._filesystem.type_name not in _FOLDERLESS:
            self._filesystem.create_dir(folder)


def _folders_between(root: str, path: str) -> list[str]:
    names = path[len(root) :].strip("/").split("/")[:-1]
    return [posixpath.join(root, *names[: depth + 1]) for depth in range(len(names))]
