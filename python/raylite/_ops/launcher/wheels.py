"""Chooses, from a folder of wheels for many machines, those that one host can install."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, NamedTuple

from raylite._base.extras import import_extra
from raylite._base.version import __version__

_VERSION = __version__.partition("+")[0]


class Wheel(NamedTuple):
    file: str
    project: str
    version: Any  # A packaging.version.Version.
    tags: set[str]


def problem_with(folder: str) -> str | None:
    """Say why a folder will not do. Hosts need the launcher's own version of raylite."""
    try:
        ours = [wheel for wheel in _wheels_in(folder) if wheel.project == "raylite"]
    except OSError as error:
        return f"Cannot list {folder}: {error.strerror}. Name a folder that holds wheels."
    if any(map(_is_ours, ours)):
        return None
    versions = ", ".join(map(str, sorted({wheel.version for wheel in ours})))
    others = f", only of {versions}" if versions else ""
    return (
        f"{folder} has no wheel of raylite {_VERSION}{others}. Put one there for each kind of "
        "host: `pip wheel -w FOLDER .`, in raylite's folder, makes this machine's."
    )


def choose(folder: str, tags: list[str]) -> list[str]:
    """Return raylite's best wheel, and then all other projects' that fit; or else nothing.

    Args:
        tags: What the host's pip accepts, best first.
    """
    ranks = {tag: rank for rank, tag in enumerate(tags)}
    fitting = [wheel for wheel in _wheels_in(folder) if wheel.tags & ranks.keys()]
    best = min(
        filter(_is_ours, fitting),
        key=lambda wheel: (
            bool(wheel.version.local),
            min(ranks.get(t, len(tags)) for t in wheel.tags),
        ),
        default=None,
    )
    if best is None:
        return []
    return [best.file, *(wheel.file for wheel in fitting if wheel.project != "raylite")]


def describe(folder: str) -> str:
    return ", ".join(wheel.file for wheel in _wheels_in(folder) if _is_ours(wheel))


def _is_ours(wheel: Wheel) -> bool:
    return wheel.project == "raylite" and wheel.version.public == _VERSION


def _wheels_in(folder: str) -> list[Wheel]:
    found = []
    for file in sorted(name for name in os.listdir(folder) if name.endswith(".whl")):
        utils = import_extra("packaging.utils", "Choosing wheels", "launcher")
        with suppress(ValueError):  # pip would not install a file with such a name.
            project, version, _, tags = utils.parse_wheel_filename(file)
            found.append(Wheel(file, project, version, set(map(str, tags))))
    return found
