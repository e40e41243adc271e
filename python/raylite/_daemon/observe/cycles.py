"""Finds the tasks on this node that wait for each other, and so for ever."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cache

from raylite._core.scheduler.records import Kind, Task, TaskState, Worker
from raylite._daemon.observe.explanations import (
    is_running,
    is_surely_waiting,
    running_tasks,
    waits_for,
)

_STEPS = 10_000  # For all searches together, so that a check cannot hold up the loop.
_MOST_STUCK = 4000
_WALKS = 50


class Waits:
    """Who waits for whom, at one moment."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        self._running = cache(lambda worker: dict.fromkeys(running_tasks(worker)))
        self._steps_left = _STEPS
        self._is_stuck: dict[Task, bool] = {}
        self.waiting = [
            task for worker in workers for task in self._running(worker) if is_surely_waiting(task)
        ]

    def cycles(self) -> list[list[Task]]:
        cycles = []
        visited: set[Task] = set()
        stuck = sorted(filter(self.is_stuck, self.waiting), key=lambda each: each.result.binary())
        for task in stuck[:_WALKS]:
            walk = []
            while task not in visited and self._take_step():
                visited.add(task)
                walk.append(task)
                task = waits_for(task, self._running)[0]
            if task in walk:
                cycles.append(walk[walk.index(task) :])
        return cycles

    def is_stuck(self, start: Task) -> bool:
        """Whether nothing that the task waits for, directly or not, can go on.

        A task goes on if any one of its blockers does, so one free task frees all that lead to it.
        """
        if start in self._is_stuck or self._steps_left <= 0:
            return self._is_stuck.get(start, False)
        found, pending = {start}, [start]
        queues: set[Hashable] = set()
        while pending:
            task = pending.pop()
            runs = is_running(task, self._running)
            if self._is_stuck.get(task) or (not runs and _was_seen(task, queues)):
                continue
            is_free = task in self._is_stuck or (runs and not is_surely_waiting(task))
            blockers = [] if is_free else waits_for(task, self._running)
            if not (blockers and self._take_step(len(blockers))) or len(found) > _MOST_STUCK:
                self._is_stuck[start] = False
                return False
            pending += [each for each in blockers if each not in found]
            found.update(blockers)
        self._is_stuck.update(dict.fromkeys(found, True))
        return True

    def leaves_node(self, task: Task) -> bool:
        """Whether the task's wait leads to nothing that is running on this node."""
        while (blockers := waits_for(task, self._running)) and self._take_step(len(blockers)):
            task = blockers[0]
            if is_running(task, self._running):
                return False
        return not blockers

    def _take_step(self, blocker_count: int = 0) -> bool:
        self._steps_left -= 1 + blocker_count // 16
        return self._steps_left > 0


def _was_seen(task: Task, queues: set[Hashable]) -> bool:
    """Note a call that only waits for its turn. All such calls of an actor wait for the same."""
    is_in_line = task.state != TaskState.WAITING and task.executing_node is None
    if task.definition.kind != Kind.METHOD or not is_in_line:
        return False
    count = len(queues)
    queues.add((task.actor, task.definition.group))
    return len(queues) == count
