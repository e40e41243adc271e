"""Environments with several agents."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raylite._base.extras import import_extra
from raylite.rllib.env.env_context import EnvContext

__all__ = ["MultiAgentEnv", "make_multi_agent"]

gymnasium = import_extra("gymnasium", "raylite.rllib", "rllib")


class MultiAgentEnv(gymnasium.Env):  # type: ignore[misc,name-defined]
    """`reset` and `step` are gymnasium's, with a dict by agent in the place of each value.

    The agents that get an observation act in the next step, so they may take turns. Any agent may
    be rewarded in any step. The key "__all__" of `terminateds` or `truncateds` ends the episode.
    Set `possible_agents`, and `observation_spaces` and `action_spaces`, which are dicts by agent.
    If the agents are alike, `observation_space` and `action_space` serve for all of them.
    """

    agents: list[Any] = []  # noqa: RUF012
    possible_agents: list[Any] = []  # noqa: RUF012
    observation_spaces: dict[Any, Any] | None = None
    action_spaces: dict[Any, Any] | None = None
    observation_space: Any = None
    action_space: Any = None

    def __init__(self) -> None:
        if not self.agents:
            ids = getattr(self, "_agent_ids", ())
            # The order of a set of texts differs between processes, so a seed would not repeat.
            is_unordered = isinstance(ids, set) and any(isinstance(each, str) for each in ids)
            self.agents = sorted(ids, key=str) if is_unordered else list(ids)
        if not self.possible_agents:
            self.possible_agents = list(self.agents)

    def get_observation_space(self, agent_id: Any) -> Any:
        return _own(self.observation_spaces or self.observation_space, agent_id)

    def get_action_space(self, agent_id: Any) -> Any:
        return _own(self.action_spaces or self.action_space, agent_id)

    def get_agent_ids(self) -> set[Any]:
        return {*(getattr(self, "_agent_ids", None) or self.possible_agents or self.agents)}

    @property
    def num_agents(self) -> int:
        return len(self.agents)

    @property
    def max_num_agents(self) -> int:
        return len(self.possible_agents)


def _own(spaces: Any, agent_id: Any) -> Any:
    by_agent = spaces.spaces if isinstance(spaces, gymnasium.spaces.Dict) else spaces
    return by_agent.get(agent_id, spaces) if isinstance(by_agent, dict) else spaces


def make_multi_agent(env_name_or_creator: str | Callable[..., Any]) -> type[MultiAgentEnv]:
    """Make a class in which each of `num_agents`, a key of its config, has a copy of this env."""

    class MultiEnv(MultiAgentEnv):
        def __init__(self, config: dict[str, Any] | None = None) -> None:
            context, make = EnvContext(config or {}), env_name_or_creator
            vars(context).update(getattr(config, "__dict__", {}))
            self.envs = [
                gymnasium.make(make) if isinstance(make, str) else make(context)
                for _ in range(context.pop("num_agents", 1))
            ]
            self.agents = list(range(len(self.envs)))
            self.observation_spaces = dict(enumerate(env.observation_space for env in self.envs))
            self.action_spaces = dict(enumerate(env.action_space for env in self.envs))
            super().__init__()

        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            self.agents, self._was_cut = list(self.possible_agents), False
            replies = [
                env.reset(seed=None if seed is None else seed + number, options=options)
                for number, env in enumerate(self.envs)
            ]
            return tuple(dict(enumerate(column)) for column in zip(*replies, strict=True))

        def step(self, action_dict: dict[int, Any]) -> Any:
            replies = {agent: self.envs[agent].step(act) for agent, act in action_dict.items()}
            seen, rewards, terminateds, truncateds, infos = (
                dict[Any, Any]({agent: replies[agent][at] for agent in replies}) for at in range(5)
            )
            self.agents = [a for a in self.agents if not (terminateds.get(a) or truncateds.get(a))]
            self._was_cut |= any(truncateds.values())
            terminateds["__all__"] = not self.agents and not self._was_cut
            truncateds["__all__"] = not self.agents and self._was_cut
            return seen, rewards, terminateds, truncateds, infos

        def close(self) -> None:
            for env in self.envs:
                env.close()

    return MultiEnv
