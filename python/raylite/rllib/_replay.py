"""Prioritised replay (Schaul and others, 2016): one buffer, or several shards in actors."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable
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


def with_observations(batch: Transitions, convert: Callable[[Array], Array]) -> Transitions:
    return batch._replace(
        observations=convert(batch.observations), successors=convert(batch.successors)
    )


class Buffer:
    """Keeps the latest transitions, and draws each by (|error| + epsilon) ** alpha.

    Its memory grows as it fills. With `compresses`, it keeps each observation as zlib's bytes.
    """

    def __init__(
        self, capacity: int, alpha: float, epsilon: float, seed: list[int], compresses: bool = False
    ) -> None:
        self._capacity = capacity
        self._tree = SumTree(capacity) if alpha else None
        self._alpha, self._epsilon, self._compresses = alpha, epsilon, compresses
        self._rng = np.random.default_rng(seed)
        self._columns: list[Array] = []
        self._added = 0
        self._greatest_error = 1.0

    def add(self, transitions: Transitions, errors: Array | None) -> None:
        """Without errors, the transitions get the greatest priority that any has had."""
        capacity, count = self._capacity, len(transitions.rewards)
        if self._compresses:
            self._layout = transitions.observations.dtype, transitions.observations.shape[1:]
            transitions = with_observations(transitions, _compressed)
        if not self._columns:
            self._columns = [np.empty((0, *c.shape[1:]), c.dtype) for c in transitions]
        serials = np.arange(self._added, self._added + count, dtype=np.int64)[-capacity:]
        self._added += count
        for column, values in zip(self._columns, transitions, strict=True):
            if len(column) < min(self._added, capacity):
                rows = min(self._added * 5 // 4, capacity)
                column.resize((rows, *column.shape[1:]), refcheck=False)  # No view of it exists.
            column[serials % capacity] = values[-capacity:]
        errors = np.full(count, self._greatest_error) if errors is None else errors
        self.update(serials, errors[-capacity:])

    def update(self, serials: Array, errors: Array) -> None:
        """Set the priorities of these transitions, except any that were overwritten meanwhile."""
        if self._tree is None:
            return
        is_kept = (serials >= self._added - self._capacity) & (serials < self._added)
        sizes = np.abs(errors[is_kept], dtype=np.float64)
        self._greatest_error = sizes.max(initial=self._greatest_error)
        self._tree.update(serials[is_kept] % self._capacity, (sizes + self._epsilon) ** self._alpha)

    def draw(self, count: int, beta: float) -> ReplaySample | None:
        if not self._added:
            return None
        if self._tree is None:
            slots = self._rng.integers(min(self._added, self._capacity), size=count)
            weights = np.ones(count, np.float32)
        else:
            slots, priorities = np.empty(count, np.int64), np.empty(count)
            fractions = (np.arange(count) + self._rng.random(count)) / count
            self._tree.sample(fractions, slots, priorities)
            weights = ((priorities.min() / priorities) ** beta).astype(np.float32)
        serials = self._added - 1 - (self._added - 1 - slots) % self._capacity
        drawn = Transitions(*[column.take(slots, 0) for column in self._columns])
        return ReplaySample(
            with_observations(drawn, self._expanded) if self._compresses else drawn,
            weights,
            serials,
        )

    def _expanded(self, packed: Array) -> Array:
        dtype, shape = self._layout
        return np.frombuffer(b"".join(map(zlib.decompress, packed)), dtype).reshape(-1, *shape)


def _compressed(observations: Array) -> Array:
    return np.array([zlib.compress(each.tobytes(), 1) for each in observations], object)


class _ReplayShard(Buffer):
    def exchange(self, feedback: tuple[Array, Array] | None, *request: Any) -> ReplaySample | None:
        if feedback is not None:
            self.update(*feedback)
        return self.draw(*request)


class Shards:
    """Draws from each shard in turn. A shard that dies restarts empty, and is filled again."""

    def __init__(
        self,
        count: int,
        capacity: int,
        alpha: float,
        epsilon: float,
        seed: list[int],
        compresses: bool,
    ) -> None:
        shard: Any = raylite.remote(num_cpus=0, max_restarts=-1)(_ReplayShard)
        each = max(1, capacity // count)
        self.actors = [
            shard.remote(each, alpha, epsilon, [*seed, n], compresses) for n in range(count)
        ]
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
