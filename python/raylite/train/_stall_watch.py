"""Names the ranks that hold up a run, with their stacks, and ends a run that cannot go on."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raylite._base.validators import show
from raylite.train import _rank
from raylite.train._rank import Status
from raylite.train._worker_group import WorkerGroup
from raylite.train.error import WorkerGroupError
from raylite.util import state

_VARIABLE = "RAY_TRAIN_COLLECTIVE_WARN_INTERVAL_S"
_FIRST_NOTICE_S = 30.0
_PROBE_S = 2.0
_DEADLOCK_S = 4.0
_IDLE_SHARE = 0.01  # A thread that uses less of a CPU is waiting, even if it polls.
_SLOW_FACTOR = 10  # A report this much later than any before it is overdue.
_SHOWN_RANKS = 4
_SHOWN_FRAMES = 12
REMEDY = (
    "Every rank must call report() as often as the others, and take as many steps between "
    "reports. A rank with no checkpoint to give calls report(metrics) all the same."
)


def first_notice_s() -> float:
    given = os.environ.get(_VARIABLE) or _FIRST_NOTICE_S
    try:
        if float(given) > 0:
            return float(given)
    except ValueError:
        pass
    raise ValueError(f"{_VARIABLE} must be a number of seconds above 0, not {show(given)}.")


class StallWatch:
    def __init__(self, group: WorkerGroup, say: Callable[[str], None]) -> None:
        self.diagnosis: str | None = None  # The last notice, until the ranks have met again.
        self._group = group
        self._say = say
        self._patience_s = first_notice_s()
        self._probe_s = min(_PROBE_S, self._patience_s / 2)
        self._longest_gap_s = 0.0
        self._met_at = self._probed_at = time.monotonic()
        self._statuses: dict[int, Status] = {}
        self._idle_since: dict[int, float] = {}

    def note_progress(self, is_report: bool) -> None:
        now = time.monotonic()
        if is_report:
            self._longest_gap_s = max(self._longest_gap_s, now - self._met_at)
        self._met_at = self._probed_at = now
        self._statuses, self._idle_since, self.diagnosis = {}, {}, None

    def look(self, parked: Mapping[int, str]) -> None:
        """`parked` says what each rank does that can go on only with all the others."""
        if (now := time.monotonic()) - self._probed_at < self._probe_s:
            return
        self._probe(now, parked)
        idle_s = {rank: now - since for rank, since in self._idle_since.items()}
        running = [rank for rank in range(len(self._group)) if rank not in parked]
        blocked = [
            rank
            for rank in running
            if idle_s[rank] and rank in self._statuses and self._statuses[rank].is_in_torch_wait
        ]
        if blocked == running and all(idle_s[rank] >= _DEADLOCK_S for rank in blocked):
            self._check_for_deadlock(parked, blocked)
        is_overdue = 0 < self._longest_gap_s * _SLOW_FACTOR < now - self._met_at
        waited_s = now - self._met_at if is_overdue else max(idle_s.values())
        if waited_s >= self._patience_s:
            self._patience_s *= 2
            suspects = [rank for rank in running if rank not in blocked] or running
            doing = {rank: "waits in PyTorch" for rank in blocked if rank not in suspects}
            self.diagnosis = (
                f"Training has waited {waited_s:.0f} s for {ranks(suspects)}."
                f"{activities({**parked, **doing})}\n{stacks(self._group, suspects)}"
            )
            self._say(self.diagnosis)

    def _probe(self, now: float, parked: Mapping[int, str]) -> None:
        before, elapsed_s = self._statuses, now - self._probed_at
        answers = self._group.statuses(self._probe_s / 2)
        self._statuses = {rank: it for rank, it in answers.items() if isinstance(it, Status)}
        for rank in range(len(self._group)):
            old, new = before.get(rank), self._statuses.get(rank)
            if old and new and rank not in parked and _has_run(old, new, elapsed_s):
                self._idle_since[rank] = now
            self._idle_since.setdefault(rank, now)
        self._probed_at = time.monotonic()

    def _check_for_deadlock(self, parked: Mapping[int, str], blocked: list[int]) -> None:
        """A parked rank begins no collective, so one that it has not begun can never end."""
        begun = [self._statuses[rank].collectives for rank in parked if rank in self._statuses]
        if begun and all(self._statuses[rank].collectives > min(begun) for rank in blocked):
            raise out_of_step(
                f"The ranks wait for each other.{activities(parked)} But {ranks(blocked)} began "
                f"another of PyTorch's collectives, such as a step's.\n"
                f"{stacks(self._group, [*blocked[:1], *list(parked)[:1]])}",
                blocked,
            )


def _has_run(old: Status, new: Status, elapsed_s: float) -> bool:
    return new.cpu_s - old.cpu_s > _IDLE_SHARE * elapsed_s or new.collectives > old.collectives


def out_of_step(text: str, culprits: Iterable[int]) -> WorkerGroupError:
    error = RuntimeError(text := f"{text}\n{REMEDY}")
    return WorkerGroupError(text, dict.fromkeys(culprits, error))


def ranks(numbers: list[int]) -> str:
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, sorted(numbers)))}"


def activities(doing: Mapping[int, str]) -> str:
    """Return a sentence for each activity, with a space before it."""
    alike: dict[str, list[int]] = {}
    for rank, activity in doing.items():
        alike.setdefault(activity, []).append(rank)
    return "".join(
        f" {'Each of ' + ranks(who) if len(who) > 1 else ranks(who).capitalize()} {activity}."
        for activity, who in alike.items()
    )


def stacks(group: WorkerGroup, chosen: list[int]) -> str:
    lines = []
    for rank in chosen[:_SHOWN_RANKS]:
        lines.append(f"{group.describe(rank)}, most recent call last:")
        place = group.places[rank]
        rows = state.get_stacks(node_id=place.node_id, actor_id=place.actor_id, timeout=5)
        frames = [each for row in rows for thread in row["threads"] for each in _own(thread)]
        if len(frames) > _SHOWN_FRAMES:
            del frames[_SHOWN_FRAMES // 2 : -_SHOWN_FRAMES // 2]
        for frame in frames:
            lines.append(f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}')
            lines += [f"    {frame['source']}"] if frame.get("source") else []
        if not frames:
            lines.append(f"  {' '.join([*rows.gaps, *(r['problem'] or '' for r in rows)]).strip()}")
    if len(chosen) > _SHOWN_RANKS:
        lines.append("`raylite stack` shows the others.")
    return "\n".join(line for line in lines if line.strip())


def _own(thread: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the frames of the training function, or of a backend's set-up, in a thread."""
    frames: list[dict[str, Any]] = thread["frames"]
    for index, frame in enumerate(frames):
        if frame["function"] in ("_run", "execute") and _is_in(frame, _rank.__name__):
            return [each for each in frames[index + 1 :] if "/raylite/train/_" not in each["file"]]
    return []


def _is_in(frame: dict[str, Any], module: str) -> bool:
    return str(frame["file"]).endswith(f"{module.replace('.', '/')}.py")
