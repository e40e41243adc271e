"""What the callbacks for training libraries share."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from raylite._base.validators import suggest
from raylite._training import storage
from raylite._training.checkpoint import Checkpoint
from raylite.tune import _session

Metrics = str | list[str] | dict[str, str] | None


def lightning_package() -> str:
    """`lightning` installs `pytorch_lightning` too, and each has its own classes."""
    return "lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"


def metric_names(metrics: Metrics) -> dict[str, str]:
    """Return Tune's name and the library's for each chosen metric. None of them means all."""
    listed = [metrics] if isinstance(metrics, str) else metrics or []
    return listed if isinstance(listed, dict) else {name: name for name in listed}


def chosen_events(name: str, given: str | list[str], known: Iterable[str]) -> set[str]:
    events = {given} if isinstance(given, str) else set(given)
    for event in events.difference(known):
        raise ValueError(f"{name} cannot be {event!r}. {suggest(event, known)}")
    return events


def report_with_file(
    metrics: dict[str, Any],
    filename: str,
    save: Callable[[str], object],
    report: Callable[..., None] = _session.report,
) -> None:
    """Report with a checkpoint that holds the file which `save(path)` writes."""
    with ExitStack() as cleanup:
        with storage.writing(tempfile.gettempdir(), storage.TO_MOVE_TEMP):
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            save(os.path.join(folder, filename))
        report(metrics, checkpoint=Checkpoint(folder))
