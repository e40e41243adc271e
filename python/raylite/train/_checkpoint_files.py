"""Joins the ranks' files into one checkpoint, and gives each rank that checkpoint back.

A file that several ranks report under one name is that of the lowest of them. A rank whose file
differs, as with its own random state, has its version kept in `.rank_N`, and gets that one back.
"""

from __future__ import annotations

import fcntl
import os
import re

from raylite._base.validators import nonempty_text
from raylite._training import checkpoint_transfer, storage
from raylite._training.checkpoint import Checkpoint
from raylite._training.checkpoint_transfer import PackedFolder

_TO_MOVE = "RAYLITE_TMPDIR, on that node, chooses where workers keep a copy of the checkpoint."
_OWN_FOLDER = re.compile(r"\.rank_\d+")


def check_name(name: str) -> None:
    nonempty_text("checkpoint_dir_name", name)
    if name.startswith(".") or re.search("[/\0]", name):
        raise ValueError(
            f"checkpoint_dir_name must be one folder's name with no dot at its start, not {name!r}."
        )


def pack(checkpoint: Checkpoint) -> PackedFolder:
    """Read what a rank reports, which may be a checkpoint that it was given."""
    with checkpoint.as_directory() as folder:
        return checkpoint_transfer.pack(folder, lambda path, _: not _OWN_FOLDER.fullmatch(path))


def join(parts: dict[int, PackedFolder], folder: str) -> None:
    """Write the files of these ranks to a new folder."""
    os.makedirs(folder)
    for rank in sorted(parts):
        own = os.path.join(folder, f".rank_{rank}")
        checkpoint_transfer.unpack(parts[rank], own)
        _merge(own, folder)


def _merge(own: str, common: str) -> None:
    """Move up what `common` lacks, and delete what it has already."""
    for name in os.listdir(own):
        mine, theirs = os.path.join(own, name), os.path.join(common, name)
        if not os.path.exists(theirs):
            os.rename(mine, theirs)
        elif os.path.isdir(mine) != os.path.isdir(theirs):
            raise ValueError(f"One rank reported {name!r} as a file, and another as a folder.")
        elif os.path.isdir(mine):
            _merge(mine, theirs)
        elif _are_equal(mine, theirs):
            os.unlink(mine)
    if not os.listdir(own):
        os.rmdir(own)


def _are_equal(first: str, second: str) -> bool:
    """`filecmp` remembers its answers by path, size and time, which two checkpoints may share."""
    with open(first, "rb") as one, open(second, "rb") as other:
        while (piece := one.read(1 << 20)) == other.read(1 << 20):
            if not piece:
                return True
    return False


def has_versions(checkpoint: Checkpoint) -> bool:
    return any(map(_OWN_FOLDER.fullmatch, checkpoint._location.names()))


def receive(files: PackedFolder | str, scratch: str, iteration: int, rank: int) -> Checkpoint:
    """Return a rank's view of a checkpoint. `files` is a folder if it is on this node already."""
    if isinstance(files, str) and not os.path.isdir(os.path.join(files, f".rank_{rank}")):
        return Checkpoint(files)
    import shutil

    with storage.writing(scratch, _TO_MOVE):
        os.makedirs(copies := os.path.join(scratch, "checkpoints"), exist_ok=True)
        with open(f"{copies}.lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The node's first rank writes the copy for all.
            for name in os.listdir(copies):
                if name.partition(".")[0] != str(iteration):
                    shutil.rmtree(os.path.join(copies, name))
            common = files if isinstance(files, str) else os.path.join(copies, str(iteration))
            if not isinstance(files, str) and not os.path.isdir(common):
                checkpoint_transfer.unpack(files, f"{common}.new")
                os.rename(f"{common}.new", common)
        if not os.path.isdir(own := os.path.join(common, f".rank_{rank}")):
            return Checkpoint(common)
        storage.copy_tree(own, view := os.path.join(copies, f"{iteration}.{rank}"), may_link=True)
        _fill(view, common)
    return Checkpoint(view)


def _fill(view: str, common: str) -> None:
    """Add the common files that a rank has no version of."""
    os.makedirs(view, exist_ok=True)
    for name in os.listdir(common):
        source, target = os.path.join(common, name), os.path.join(view, name)
        if os.path.isdir(source):
            if not _OWN_FOLDER.fullmatch(name):
                _fill(target, source)
        elif not os.path.exists(target):
            os.symlink(source, target)
