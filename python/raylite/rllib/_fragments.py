"""What sampling yields."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from raylite.rllib._networks import Array


class Fragment(NamedTuple):
    """Steps of one policy. `rewards` to `ended` have the shape (steps, columns).

    A column is one environment, or runs of steps laid end to end. `observations` begins with the
    observations that were acted on, in the order of `actions` and of `rewards.ravel()`. The final
    observations of the fragment and of its episodes follow. `successors` indexes `observations`, so
    no observation is stored twice.
    """

    observations: Array
    actions: Array
    rewards: Array
    successors: Array
    terminated: Array
    ended: Array  # By termination, by a time limit, or since the next row is of another run.
    memory: Array  # Of each observation. It has no columns unless the policy is recurrent.

    def only(self, is_kept: Array) -> Fragment:
        """Return these steps, in one column. A step that is left out must follow an end."""
        ended = self.ended.copy()
        ended[-1] = True
        rows = np.arange(is_kept.size).reshape(is_kept.shape).T[is_kept.T]
        rest = np.flatnonzero(~is_kept), np.arange(is_kept.size, len(self.observations))
        order = np.concatenate([rows, *rest])
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        columns = (self.rewards, places[self.successors], self.terminated, ended)
        rewards, successors, terminated, ended = (c.reshape(-1, 1)[rows] for c in columns)
        seen, memory = self.observations[order], self.memory[order]
        return Fragment(seen, self.actions[rows], rewards, successors, terminated, ended, memory)


class Episode(NamedTuple):
    reward: float
    length: int
    env_index: int
    agents: tuple[tuple[Any, str, float], ...] = ()  # Of several: the id, the policy, the return.
    was_cut: bool = False  # By evaluation, since it would not end.
