"""What `train` and `evaluate` return, under RLlib's older keys and its newer ones."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

Outcome = tuple[float, float]  # An episode's return and length.


class Counts(NamedTuple):
    steps: int = 0
    steps_total: int = 0
    steps_trained: int = 0
    episodes: int = 0
    episodes_total: int = 0
    workers: int = 0
    restarts: int = 0
    seconds: float = 1.0


def of_training(
    recent: Iterable[Outcome], counts: Counts, learner: dict[str, float]
) -> dict[str, Any]:
    result = _summary(recent, counts.episodes)
    result["env_runners"].update(
        num_episodes_lifetime=counts.episodes_total,
        num_env_steps_sampled=counts.steps,
        num_env_steps_sampled_lifetime=counts.steps_total,
    )
    return {
        **result,
        "episodes_total": counts.episodes_total,
        "timesteps_this_iter": counts.steps,
        "timesteps_total": counts.steps_total,
        "num_env_steps_sampled": counts.steps_total,
        "num_env_steps_sampled_lifetime": counts.steps_total,
        "num_env_steps_sampled_this_iter": counts.steps,
        "num_env_steps_sampled_throughput_per_sec": counts.steps / counts.seconds,
        "num_env_steps_trained": counts.steps_trained,
        "num_healthy_workers": counts.workers,
        "num_remote_worker_restarts": counts.restarts,
        "learners": {"default_policy": learner},
        "info": {"learner": {"default_policy": {"learner_stats": learner}}},
    }


def of_evaluation(played: list[Outcome]) -> dict[str, Any]:
    returns, lengths = map(list, zip(*played, strict=True))
    history = {"episode_reward": returns, "episode_lengths": lengths}
    return {**_summary(played, len(played)), "hist_stats": history}


def _summary(episodes: Iterable[Outcome], count: int) -> dict[str, Any]:
    table = np.array(list(episodes) or [(math.nan, math.nan)])
    older, newer = {"episodes_this_iter": count}, {"num_episodes": count}
    for name in ("mean", "min", "max"):
        reward, length = getattr(table, name)(0).tolist()
        older[f"episode_reward_{name}"] = newer[f"episode_return_{name}"] = reward
        newer[f"episode_len_{name}"] = length
    return {**older, "episode_len_mean": newer["episode_len_mean"], "env_runners": newer}
