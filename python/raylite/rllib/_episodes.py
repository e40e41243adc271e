"""Episodes as callbacks see them. Runners record them only for a callback that asks."""

from __future__ import annotations

import copy
import time
import uuid
from collections import defaultdict
from typing import Any

import numpy as np


class _Episode:
    """Observations and actions are as the environment has them, and rewards are unclipped.

    Each `get_` method returns a list of all items, or of those at a list or slice of indices, or
    else the one item at an index.
    """

    def __init__(self) -> None:
        self.episode_id = uuid.uuid4().int
        self.id_ = f"{self.episode_id:032x}"
        self.is_terminated = self.is_truncated = False
        self.custom_data: dict[str, Any] = {}
        self.user_data = self.custom_data
        self.custom_metrics: dict[str, float] = {}  # Results have their mean, min and max.
        self.hist_data: dict[str, list[Any]] = {}  # Results have these lists, joined.
        self._temporary: dict[str, list[Any]] = defaultdict(list)
        self._started = self._stepped = time.perf_counter()
        self._observations: list[Any] = []
        self._infos: list[Any] = []
        self._actions: list[Any] = []
        self._rewards: list[Any] = []

    def _see(self, observation: Any, info: Any) -> None:
        # An environment may reuse its arrays and dicts.
        self._observations.append(copy.deepcopy(observation))
        self._infos.append(copy.copy(info))

    def _step(self, action: Any, observation: Any, reward: Any, info: Any) -> None:
        self._actions.append(action)
        self._rewards.append(copy.copy(reward))
        self._see(observation, info)
        self._stepped = time.perf_counter()

    def _since(self, step: int) -> Any:
        part = copy.copy(self)
        for name in ("_observations", "_infos", "_actions", "_rewards"):
            setattr(part, name, getattr(self, name)[step:])
        return part

    def __len__(self) -> int:
        return len(self._actions)

    def __bool__(self) -> bool:
        return True

    env_steps = __len__
    length = t = property(__len__)

    @property
    def is_done(self) -> bool:
        return self.is_terminated or self.is_truncated

    @property
    def total_reward(self) -> float:
        return self.get_return()

    def get_return(self) -> float:
        return float(np.sum(sum(self._rewards)))

    def get_duration_s(self) -> float:
        return self._stepped - self._started

    def get_observations(self, indices: Any = None, *agent_ids: Any, **agents: Any) -> Any:
        return self._get(self._observations, indices, *agent_ids, **agents)

    def get_infos(self, indices: Any = None, *agent_ids: Any, **agents: Any) -> Any:
        return self._get(self._infos, indices, *agent_ids, **agents)

    def get_actions(self, indices: Any = None, *agent_ids: Any, **agents: Any) -> Any:
        return self._get(self._actions, indices, *agent_ids, **agents)

    def get_rewards(self, indices: Any = None, *agent_ids: Any, **agents: Any) -> Any:
        return self._get(self._rewards, indices, *agent_ids, **agents)

    def _get(self, items: list[Any], indices: Any) -> Any:
        if isinstance(indices, list):
            return [items[index] for index in indices]
        return list(items) if indices is None else items[indices]

    def add_temporary_timestep_data(self, key: str, data: Any) -> None:
        self._temporary[key].append(data)

    def get_temporary_timestep_data(self, key: str) -> list[Any]:
        return self._temporary[key]

    def last_observation_for(self, agent_id: Any = None) -> Any:
        return self._last(self._observations, agent_id)

    last_raw_obs_for = last_observation_for

    def last_info_for(self, agent_id: Any = None) -> Any:
        return self._last(self._infos, agent_id)

    def last_action_for(self, agent_id: Any = None) -> Any:
        return self._last(self._actions, agent_id)

    def last_reward_for(self, agent_id: Any = None) -> Any:
        return self._last(self._rewards, agent_id) or 0.0

    def _last(self, items: list[Any], agent_id: Any) -> Any:
        return items[-1] if items else None


class SingleAgentEpisode(_Episode):
    """An episode of a `gymnasium.Env`."""

    observations = property(_Episode.get_observations)
    infos = property(_Episode.get_infos)
    actions = property(_Episode.get_actions)
    rewards = property(_Episode.get_rewards)
    agent_steps = _Episode.__len__


class MultiAgentEpisode(_Episode):
    """An episode of a `MultiAgentEnv`. Each `get_` method returns a dict by agent.

    Indices count the environment's steps, and an agent is absent where it had no part in them.
    """

    @property
    def agent_ids(self) -> set[Any]:
        return {agent for step in self._observations for agent in step}

    def get_agents(self) -> list[Any]:
        return list(dict.fromkeys(agent for step in self._observations for agent in step))

    def agent_steps(self) -> int:
        return sum(map(len, self._actions))

    def get_return(self) -> float:
        return float(np.sum(sum(sum(step.values()) for step in self._rewards)))

    @property
    def agent_episodes(self) -> dict[Any, SingleAgentEpisode]:
        episodes: dict[Any, SingleAgentEpisode] = defaultdict(SingleAgentEpisode)
        for name in ("_observations", "_infos", "_actions", "_rewards"):
            for agent, items in self._get(getattr(self, name), None).items():
                setattr(episodes[agent], name, items)
        return {agent: episodes[agent] for agent in self.get_agents()}

    def _get(self, items: list[Any], indices: Any, agent_ids: Any = None) -> Any:
        found = super()._get(items, indices)
        if isinstance(found, list):
            steps, found = found, defaultdict(list)
            for step in steps:
                for agent, item in step.items():
                    found[agent].append(item)
        if agent_ids is None:
            return dict(found)
        wanted = agent_ids if isinstance(agent_ids, (list, set)) else [agent_ids]
        return {agent: item for agent, item in found.items() if agent in wanted}

    def _last(self, items: list[Any], agent_id: Any) -> Any:
        return next((step[agent_id] for step in reversed(items) if agent_id in step), None)
