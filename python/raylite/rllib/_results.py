"""What `train` and `evaluate` return, under RLlib's older keys and its newer ones."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# An episode's return and length, and if it had several agents, each one's id, policy and return.
Outcome = tuple[float, float, Any]


class Counts(NamedTuple):
    steps: int = 0
    steps_total: int = 0
    steps_trained: int = 0
    agent_steps: int = 0
    episodes: int = 0
    episodes_total: int = 0
    workers: int = 0
    restarts: int = 0
    seconds: float = 1.0


def of_training(
    recent: Sequence[Outcome], counts: Counts, learners: dict[str, dict[str, float]]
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
        "agent_timesteps_total": counts.agent_steps,
        "num_agent_steps_sampled": counts.agent_steps,
        "num_env_steps_trained": counts.steps_trained,
        "num_healthy_workers": counts.workers,
        "num_remote_worker_restarts": counts.restarts,
        "learners": learners,
        "info": {"learner": {key: {"learner_stats": own} for key, own in learners.items()}},
    }


class _Evaluation(dict[str, Any]):
    """RLlib's `evaluate` once put its result under the key "evaluation"."""

    def __missing__(self, key: str) -> _Evaluation:
        if key != "evaluation":
            raise KeyError(key)
        return self


def of_evaluation(played: list[Outcome], cut: int) -> dict[str, Any]:
    return _Evaluation(_summary(played, len(played)), num_episodes_cut=cut)


def _summary(episodes: Sequence[Outcome], count: int) -> dict[str, Any]:
    table = np.array([each[:2] for each in episodes] or [(math.nan, math.nan)])
    older: dict[str, Any] = {"episodes_this_iter": count}
    newer: dict[str, Any] = {"num_episodes": count}
    for name in ("mean", "min", "max"):
        reward, length = getattr(table, name)(0).tolist()
        older[f"episode_reward_{name}"] = newer[f"episode_return_{name}"] = reward
        newer[f"episode_len_{name}"] = length
    older["episode_len_mean"] = newer["episode_len_mean"]
    by_agent, by_policy, by_module = (defaultdict[str, list[float]](list) for _ in range(3))
    for *_, agents in episodes:
        for agent, policy, reward in agents:
            by_agent[agent].append(reward)
            by_policy[policy].append(reward)
        # The older keys are of each agent that a policy plays, and the newer of their sum.
        for key in {policy for _, policy, _ in agents}:
            by_module[key].append(sum(reward for _, policy, reward in agents if policy == key))
    if by_agent:
        for name, method in (("mean", _mean), ("min", min), ("max", max)):
            older[f"policy_reward_{name}"] = {k: method(own) for k, own in by_policy.items()}
        newer["agent_episode_returns_mean"] = {k: _mean(own) for k, own in by_agent.items()}
        newer["module_episode_returns_mean"] = {k: _mean(own) for k, own in by_module.items()}
    history = {
        "episode_reward": [each[0] for each in episodes],
        "episode_lengths": [each[1] for each in episodes],
        **{f"policy_{key}_reward": own for key, own in by_policy.items()},
    }
    return {
        **older,
        "sampler_results": older,
        "env_runners": {**older, **newer},
        "hist_stats": history,
    }


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
