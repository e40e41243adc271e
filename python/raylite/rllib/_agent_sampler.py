"""Samples environments with any number of agents, and plays whole episodes.

An agent's step is complete when it next observes, or finishes. The rewards that come meanwhile,
also in other agents' turns, are those of its action. So are those that come after it has finished.
So a finished agent's last steps wait for the episode's end.
"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raylite.rllib._env_copies import EnvCopy
from raylite.rllib._fragments import Fragment
from raylite.rllib._networks import Array
from raylite.rllib._notices import notice
from raylite.rllib._policy import Policies
from raylite.rllib._recurrent import REWARD

_LONG_EPISODE = 30_000
_LONGEST_WAIT = 1000  # Steps, since an episode may never end.


@dataclass
class _Run:
    """Steps of one agent in a row. It is the agent's turn while it has an observation to spare."""

    policy_id: str
    memories: list[Array]
    observations: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    is_terminal: bool = False

    def cut(self) -> _Run:
        """Split off the complete steps."""
        at = len(self.observations) - 1
        columns = (
            self.memories[: at + 1],
            self.observations[:],
            self.actions[:at],
            self.rewards[:at],
        )
        del self.memories[:at], self.observations[:at], self.actions[:at], self.rewards[:at]
        return _Run(self.policy_id, *columns)


class AgentSampler:
    def __init__(self, copies: list[EnvCopy], policies: Policies, rng: np.random.Generator) -> None:
        self._copies, self._policies, self._rng = copies, policies, rng
        self._runs: list[dict[Any, _Run]] = [{} for _ in copies]
        self._complete: list[_Run] = []
        self._last_rewards: list[dict[Any, list[float]]] = [{} for _ in copies]
        self._waiting: list[deque[tuple[int, _Run]]] = [deque() for _ in copies]
        self.steps = 0
        for copy, seed in zip(copies, rng.integers(2**31, size=len(copies)).tolist(), strict=True):
            self._observe(copy, copy.reset_agents(seed), {})

    def sample(
        self, steps: int, noise: Array | None, explores: bool, is_whole: bool
    ) -> dict[str, Fragment]:
        """Take that many steps in each copy. With `is_whole`, go on until its episode ends."""
        self.steps, playing = 0, self._copies
        while playing:
            ended = self._advance(playing, noise, explores)
            if (steps := steps - 1) <= 0:
                playing = [copy for copy in playing if is_whole and copy not in ended]
            if steps == -_LONG_EPISODE:
                notice(
                    f"An episode has run for over {_LONG_EPISODE:,} steps, and batch_mode "
                    "'complete_episodes' waits for its end. Set horizon, or remove batch_mode."
                )
        runs = self._complete + [run.cut() for runs in self._runs for run in runs.values()]
        self._complete, by_policy = [], defaultdict(list)
        for run in runs:
            if run.actions:
                by_policy[run.policy_id].append(run)
        return {key: _joined(own) for key, own in by_policy.items()}

    def play(
        self, episodes: int, noise: Array, explores: bool, most_steps: float, most_s: float
    ) -> None:
        """Play whole episodes. Each copy has a quota, or short episodes would dominate.

        An episode is cut after `most_steps`. If none ends for `most_s`, all are, and play stops.
        """
        quotas = {
            copy: len(range(copy.number, episodes, len(self._copies))) for copy in self._copies
        }
        deadline = time.monotonic() + most_s
        while playing := [copy for copy in quotas if quotas[copy]]:
            ended = self._advance(playing, noise, explores)
            self._complete.clear()
            is_late = not ended and time.monotonic() > deadline
            for copy in playing:
                if is_late or copy.length >= most_steps:
                    copy.finish(was_cut=True)
                    self._begin(copy)
                    ended.append(copy)
                elif copy.length % 100 == 0:  # Nothing learns from the steps.
                    for run in self._runs[copy.number].values():
                        run.cut()
            for copy in ended:
                quotas[copy] = 0 if is_late else quotas[copy] - 1
                deadline = time.monotonic() + most_s

    def _advance(self, copies: list[EnvCopy], noise: Array | None, explores: bool) -> list[EnvCopy]:
        """Take one step in each of these copies. Return those whose episodes have ended."""
        turns = defaultdict(list)
        for copy in copies:
            for agent, run in self._runs[copy.number].items():
                if len(run.observations) > len(run.actions):
                    turns[run.policy_id].append((copy.number, agent, run))
        chosen: dict[int, dict[Any, Any]] = defaultdict(dict)
        for key, own in turns.items():
            policy, (numbers, agents, runs) = self._policies[key], zip(*own, strict=True)
            memory = np.array([run.memories[-1] for run in runs]) if policy.memory_size else None
            inputs = policy.preprocess(np.array([run.observations[-1] for run in runs]), memory)
            levels = None if noise is None else noise[list(numbers)]
            actions = policy.act(inputs, self._rng, levels, explores)
            later, for_env = policy.memory_after(actions), policy.spaces.for_env(actions)
            for at, run in enumerate(runs):
                run.actions.append(actions[at])
                run.memories.append(later[at])
                run.rewards.append(0.0)
                chosen[numbers[at]][agents[at]] = for_env[at]
        self.steps += len(copies)
        return [copy for copy in copies if self._step(copy, chosen[copy.number])]

    def _step(self, copy: EnvCopy, actions: dict[Any, Any]) -> bool:
        observations, rewards, ends, is_over = copy.step_agents(actions)
        runs, waiting = self._runs[copy.number], self._waiting[copy.number]
        finished = self._last_rewards[copy.number]
        for agent, reward in rewards.items():
            if agent in runs:
                runs[agent].rewards[-1] += reward
            elif reward and finished.get(agent):
                finished[agent][-1] += reward
        self._observe(copy, observations, ends)
        for agent in [*runs] if is_over else [agent for agent in ends if agent in runs]:
            run = runs.pop(agent)
            if len(run.observations) == len(run.actions):  # It was shown no last observation.
                run.observations.append(run.observations[-1])
            run.is_terminal = ends.get(agent, False)
            finished[agent] = run.rewards
            waiting.append((copy.length + _LONGEST_WAIT, run))
        while waiting and (is_over or waiting[0][0] <= copy.length):
            self._complete.append(waiting.popleft()[1])
        if is_over:
            self._begin(copy)
        return is_over

    def _begin(self, copy: EnvCopy) -> None:
        for by_copy in (self._runs, self._last_rewards, self._waiting):
            by_copy[copy.number].clear()
        self._observe(copy, copy.reset_agents(), {})

    def _observe(self, copy: EnvCopy, observations: dict[Any, Any], ends: dict[Any, bool]) -> None:
        runs = self._runs[copy.number]
        for agent, observation in observations.items():
            if agent not in runs:
                if agent in ends:
                    continue
                key = copy.policy_id(agent)
                runs[agent] = _Run(key, [np.zeros(self._policies[key].memory_size, np.float32)])
            run = runs[agent]
            policy = self._policies[run.policy_id]
            try:
                run.observations.append(policy.encode([observation])[0])
            except (ValueError, TypeError, LookupError) as error:
                if agent is None:
                    raise
                raise ValueError(
                    f"The observation of the agent {agent!r} does not fit the space of its policy, "
                    f"{run.policy_id!r}: {error}"
                ) from error
            if policy.memory_size and run.rewards:
                run.memories[-1][REWARD] = run.rewards[-1]


def _joined(runs: list[_Run]) -> Fragment:
    """Lay the runs end to end, in one column."""

    def stacked(columns: list[list[Array]]) -> Array:
        return np.array([row for rows in columns for row in rows[:-1]] + [r[-1] for r in columns])

    lasts = np.cumsum([len(run.actions) for run in runs]) - 1
    count = lasts[-1] + 1
    successors = np.arange(1, count + 1)[:, None]
    successors[lasts, 0] = count + np.arange(len(runs))
    terminated, ended = np.zeros((2, count, 1), bool)
    terminated[lasts, 0], ended[lasts] = [run.is_terminal for run in runs], True
    return Fragment(
        stacked([run.observations for run in runs]),
        np.array([action for run in runs for action in run.actions]),
        np.array([[reward] for run in runs for reward in run.rewards], np.float32),
        successors,
        terminated,
        ended,
        stacked([run.memories for run in runs]),
    )
