"""Credit for rewards. A time limit or a fragment's end bootstraps, and a true end does not."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from raylite.rllib._env_runner import Fragment
from raylite.rllib._networks import Array


class Transitions(NamedTuple):
    """The value of each action is its reward, plus its discount times the successor's value."""

    observations: Array
    actions: Array
    rewards: Array
    discounts: Array
    successors: Array


def advantages(fragment: Fragment, values: Array, gamma: float, lambda_: float) -> Array:
    """Return generalised advantage estimates, given the value of each observation."""
    rewards = fragment.rewards
    later = np.where(fragment.terminated, 0, values[fragment.successors])
    gains: Array = rewards + gamma * later - values[: rewards.size].reshape(rewards.shape)
    carried = np.where(fragment.ended, 0, gamma * lambda_)
    for step in reversed(range(len(gains) - 1)):
        gains[step] += carried[step] * gains[step + 1]
    return gains.astype(np.float32)


def n_step(fragment: Fragment, gamma: float, steps: int) -> Transitions:
    """Look `steps` ahead from each step, or as far as its episode and the fragment go."""
    rewards, successors = fragment.rewards.copy(), fragment.successors.copy()
    discounts = np.where(fragment.terminated, 0, gamma).astype(np.float32)
    goes_on = ~fragment.ended
    for ahead in range(1, min(steps, len(rewards))):
        is_open = goes_on[:-ahead]
        rewards[:-ahead] += is_open * discounts[:-ahead] * fragment.rewards[ahead:]
        discounts[:-ahead] *= np.where(is_open, gamma * ~fragment.terminated[ahead:], 1)
        successors[:-ahead][is_open] = fragment.successors[ahead:][is_open]
        is_open &= ~fragment.ended[ahead:]
    seen = fragment.observations
    return Transitions(
        seen[: rewards.size],
        fragment.actions,
        rewards.ravel(),
        discounts.ravel(),
        seen[successors.ravel()],
    )
