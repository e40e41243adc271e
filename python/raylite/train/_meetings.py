"""Gathers the messages of one attempt's ranks, and finds ranks that are out of step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raylite.train import _stall_watch
from raylite.train._rank import Returned
from raylite.train._session import CheckpointWanted, Meeting, Report
from raylite.train._worker_group import WorkerGroup
from raylite.train.error import WorkerGroupError


class Meetings:
    """`checkpoint_for` answers a rank that asks for the checkpoint, which waits for no other."""

    def __init__(
        self, group: WorkerGroup, checkpoint_for: Callable[[int, CheckpointWanted], Any]
    ) -> None:
        self._group = group
        self._checkpoint_for = checkpoint_for
        self._parked: dict[int, Meeting | Returned] = {}

    @property
    def activities(self) -> dict[int, str]:
        """What each rank does that can go on only with all the others."""
        return {rank: _activity(message) for rank, message in self._parked.items()}

    def gather(self, reports: int) -> list[Any]:
        """Return each rank's message, once all have come to the same call or have returned."""
        group, parked = self._group, self._parked
        while len(parked) < len(group):
            rank, message = group.next_answer()
            if isinstance(message, CheckpointWanted):
                answer = self._checkpoint_for(rank, message)
                group.expect(rank, group.actors[rank].step.remote(answer))
                continue
            parked[rank] = message
            if _activity(message) != _activity(parked[first := next(iter(parked))]):
                waiting = [each for each in (rank, first) if isinstance(parked[each], Meeting)]
                raise _stall_watch.out_of_step(
                    f"The ranks are out of step after {reports} reports."
                    f"{_stall_watch.activities(self.activities)}\n"
                    f"{_stall_watch.stacks(group, waiting)}",
                    {rank, first}.difference(waiting) or waiting,
                )
        return [parked.pop(rank) for rank in range(len(group))]

    def answer(self, answers: list[Any]) -> None:
        for rank, (actor, answer) in enumerate(zip(self._group.actors, answers, strict=True)):
            self._group.expect(rank, actor.step.remote(answer))


def check_epochs(reports: list[Report]) -> None:
    for rank, report in enumerate(reports):
        for name, count in report.epochs.items():
            if (first := reports[0].epochs.get(name, count)) != count:
                text = (
                    f"Rank 0 has begun {first} loops over the dataset {name!r}, and rank {rank} "
                    f"has begun {count}, so their rows are of different epochs. Every rank must "
                    "loop as often, also to look at one batch. For a dataset that one rank reads "
                    "whole, see DataConfig(datasets_to_split=...)."
                )
                raise WorkerGroupError(text, {rank: RuntimeError(text)})


def _activity(message: Meeting | Returned) -> str:
    return "has returned" if isinstance(message, Returned) else f"waits in {message.call}()"
