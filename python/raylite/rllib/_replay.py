"""Prioritised replay (Schaul and others, 2016): one buffer, or several shards in actors."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

import raylite
from raylite import exceptions
from raylite.rllib._env_runner_group import WORKER_LOST_ERRORS
from raylite.rllib._networks import Array
from raylite.rllib._returns import Transitions
from raylite.rllib._sum_tree import SumTree

_AHEAD = 2  # Draws that each shard has under way, so that the learner need not wait for one.


class ReplaySample(NamedTuple):
    transitions: Transitions
    weights: Array  # Importance weights, which undo the bias of drawing by priority.
    serials: Array  # A transition's serial is how many were added before it.


class Buffer:
    """Keeps the latest transitions, and draws each by (|error| + epsilon) ** alpha."""

    def __init__(self, capacity: int, alpha: float, epsilon: float, seed: list[int]) -> None:
        self._tree = SumTree(capacity)
        self._alpha, self._epsilon = alpha, epsilon
        self._rng = np.random.default_rng(seed)
        self._columns: list[Array] = []
        self._added = 0

    def add(self, transitions: Transitions, errors: Array) -> None:
        capacity = self._tree.capacity
        if not self._columns:
            self._columns = [np.empty((capacity, *c.shape[1:]), c.dtype) for c in transitions]
        serials = np.arange(self._added, self._added + len(errors), dtype=np.int64)[-capacity:]
        self._added += len(errors)
        for column, values in zip(self._columns, transitions, strict=True):
            column[serials % capacity] = values[-capacity:]
        self.update(serials, errors[-capacity:])

    def update(self, serials: Array, errors: Array) -> None:
        """Set the priorities of these transitions, except any that were overwritten meanwhile."""
        capacity = self._tree.capacity
        is_kept = (serials >= self._added - capacity) & (serials < self._added)
        priorities = (np.abs(errors[is_kept], dtype=np.float64) + self._epsilon) ** self._alpha
        self._tree.update(serials[is_kept] % capacity, priorities)

    def draw(self, count: int, beta: float) -> ReplaySample | None:
        if not self._tree.total:
            return None
        slots, priorities = np.empty(count, np.int64), np.empty(count)
        self._tree.sample((np.arange(count) + self._rng.random(count)) / count, slots, priorities)
        weights = (priorities.min() / priorities) ** beta
        serials = self._added - 1 - (self._added - 1 - slots) % self._tree.capacity
        drawn = Transitions(*[column.take(slots, 0) for column in self._columns])
        return ReplaySample(drawn, weights.astype(np.float32), serials)


class _ReplayShard(Buffer):
    def exchange(self, feedback: tuple[Array, Array] | None, *request: Any) -> ReplaySample | None:
        if feedback is not None:
            self.update(*feedback)
        return self.draw(*request)


class Shards:
    """Draws from each shard in turn. A shard that dies restarts empty, and is filled again."""

    def __init__(
        self, count: int, capacity: int, alpha: float, epsilon: float, seed: list[int]
    ) -> None:
        shard: Any = raylite.remote(num_cpus=0, max_restarts=-1)(_ReplayShard)
        each = max(1, capacity // count)
        self.actors = [shard.remote(each, alpha, epsilon, [*seed, n]) for n in range(count)]
        self._turns = cycle(self.actors * _AHEAD)
        self._draws: deque[tuple[Any, Any]] = deque()
        self._feedback: tuple[Any, tuple[Array, Array]] | None = None
        self._latest: Any = None

    def draw(self, count: int, beta: float) -> ReplaySample | None:
        """Return None if the shard whose turn it is has nothing."""
        while len(self._draws) < _AHEAD * len(self.actors):
            actor = next(self._turns)  # With a full queue, this is the shard of the latest draw.
            feedback, self._feedback = self._feedback, None
            is_same_shard = feedback is not None and feedback[0] is actor
            call = actor.exchange.remote(
                feedback[1] if feedback and is_same_shard else None, count, beta
            )
            self._draws.append((actor, call))
        self._latest, call = self._draws.popleft()
        try:
            return raylite.get(call)  # type: ignore[no-any-return]
        except WORKER_LOST_ERRORS:
            return None

    def update(self, serials: Array, errors: Array) -> None:
        """Set the priorities of the latest draw. The errors travel with the next request."""
        self._feedback = self._latest, (serials, errors)

    def close(self) -> None:
        actors, self.actors = self.actors, []
        self._draws.clear()
        self._turns, self._feedback, self._latest = cycle(()), None, None
        with suppress(exceptions.RayError, ValueError):  # The session may have ended.
            for actor in actors if raylite.is_initialized() else ():
                raylite.kill(actor)
