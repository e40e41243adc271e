"""PettingZoo's two kinds of environment, each as a `MultiAgentEnv`."""

from __future__ import annotations

from typing import Any

from raylite.rllib.env.multi_agent_env import MultiAgentEnv, gymnasium

__all__ = ["MultiAgentEnv", "ParallelPettingZooEnv", "PettingZooEnv"]


class _Adapter(MultiAgentEnv):
    def __init__(self, env: Any) -> None:
        is_turn_based = hasattr(env, "agent_iter")
        if is_turn_based != isinstance(self, PettingZooEnv):
            right = "PettingZooEnv" if is_turn_based else "ParallelPettingZooEnv"
            raise TypeError(f"{type(self).__name__} cannot wrap {env}. Use {right}.")
        self.env = self.par_env = env
        self.agents = list(env.possible_agents)
        self.observation_spaces = {agent: env.observation_space(agent) for agent in self.agents}
        self.action_spaces = {agent: env.action_space(agent) for agent in self.agents}
        self.observation_space = gymnasium.spaces.Dict(self.observation_spaces)
        self.action_space = gymnasium.spaces.Dict(self.action_spaces)
        super().__init__()

    def _with_the_end(self, *reply: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        seen, rewards, terminateds, truncateds, infos = map(dict, reply)
        self.agents = list(self.env.agents)
        was_cut = any(truncateds.values())
        terminateds["__all__"] = not self.agents and not was_cut
        truncateds["__all__"] = not self.agents and was_cut
        return seen, rewards, terminateds, truncateds, infos

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    @property
    def get_sub_environments(self) -> Any:
        return self.env.unwrapped


class PettingZooEnv(_Adapter):
    """Wraps an environment in which agents take turns: a module's `env()`."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.env.reset(seed=seed, options=options)
        self.agents, agent = list(self.env.agents), self.env.agent_selection
        return {agent: self.env.observe(agent)}, {agent: self.env.infos[agent]}

    def step(self, action_dict: dict[Any, Any]) -> Any:
        env = self.env
        env.step(action_dict[env.agent_selection])
        reply: list[dict[Any, Any]] = [{}, {}, {}, {}, {}]
        while env.agents:  # An agent that has finished takes one last turn, with no action.
            agent, last = env.agent_selection, env.last()
            for column, value in zip(reply, last, strict=True):
                column[agent] = value
            if not (last[2] or last[3]):
                break
            env.step(None)
        return self._with_the_end(*reply)


class ParallelPettingZooEnv(_Adapter):
    """Wraps an environment in which all agents act at once: a module's `parallel_env()`."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        seen, infos = self.env.reset(seed=seed, options=options)
        self.agents = list(self.env.agents)
        return seen, infos or {}

    def step(self, action_dict: dict[Any, Any]) -> Any:
        return self._with_the_end(*self.env.step(action_dict))
