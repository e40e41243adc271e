"""Credit for rewards. A time limit or a fragment's end bootstraps, and a true end does not."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from raylite.rllib._fragments import Fragment
from raylite.rllib._kernels import accumulate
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
    return _summed(_errors(fragment, values, gamma), ~fragment.ended * (gamma * lambda_))


def v_trace(
    fragment: Fragment, values: Array, ratios: Array, gamma: float, lambda_: float, most: float
) -> tuple[Array, Array]:
    """Correct for steps that an older policy took (Espeholt and others, 2018).

    `ratios` are each action's probability now over that when it was taken. Return how far each
    value's target is above the value, and each action's advantage, not yet weighted by its ratio.
    """
    errors, carried = _errors(fragment, values, gamma), ~fragment.ended * np.float32(gamma)
    ratios = ratios.reshape(errors.shape)
    gaps = _summed(np.minimum(ratios, most) * errors, carried * lambda_ * np.minimum(ratios, 1))
    errors[:-1] += carried[:-1] * lambda_ * gaps[1:]
    return gaps, errors


def _errors(fragment: Fragment, values: Array, gamma: float) -> Array:
    rewards = fragment.rewards
    later = np.where(fragment.terminated, 0, values[fragment.successors])
    errors = rewards + gamma * later - values[: rewards.size].reshape(rewards.shape)
    return np.asarray(errors, np.float32)


def _summed(terms: Array, carried: Array) -> Array:
    sums = np.array(terms, np.float32, order="C")
    accumulate(sums, np.ascontiguousarray(carried, np.float32))
    return sums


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
