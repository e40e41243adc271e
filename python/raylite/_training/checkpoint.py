"""A checkpoint is a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raylite._training import storage
from raylite._training.storage import local_path, refuse_filesystem

_METADATA_FILE = ".metadata.json"


class Checkpoint:
    """Names a folder that holds a trial's state. `report` copies it to the experiment's folder."""

    def __init__(self, path: str | os.PathLike[str], filesystem: None = None) -> None:
        refuse_filesystem("filesystem", filesystem)
        self.path = local_path("A checkpoint's path", path)

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        return cls(path)

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files to `path`, or to a new temporary folder, and return that."""
        import tempfile

        source = self._existing()
        with storage.writing(tempfile.gettempdir() if path is None else path):
            target = tempfile.mkdtemp(prefix="checkpoint_") if path is None else os.fspath(path)
            if os.path.realpath(target) != os.path.realpath(source):
                storage.copy_tree(source, target)
        return target

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        """Yield the folder itself, for reading."""
        yield self._existing()

    def get_metadata(self) -> dict[str, Any]:
        import json

        try:
            with open(os.path.join(self._existing(), _METADATA_FILE), encoding="utf-8") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            self._existing()
            return {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        import json

        text = json.dumps(metadata)
        path = os.path.join(self._existing(), _METADATA_FILE)
        with storage.writing(self.path), storage.replacing(path) as file:
            file.write(text.encode())

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata({**self.get_metadata(), **metadata})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(path={self.path!r})"

    def _existing(self) -> str:
        if not os.path.isdir(self.path):
            raise FileNotFoundError(
                f"The checkpoint {self.path} is not a folder on this node. Report a temporary "
                "folder before it is deleted, and see num_to_keep if it is an old checkpoint."
            )
        return self.path
