"""One copy of an environment, with the account of its episode.

A copy checks what the environment returns, applies `horizon`, calls the callbacks, and if asked to,
replaces an environment that has raised.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from raylite._base.validators import show
from raylite.rllib._fragments import Episode
from raylite.rllib._notices import notice
from raylite.rllib._settings import Settings

_FAILURES_IN_A_ROW = 5
# By agent: observations, rewards, and for those that have finished, whether that is a true end.
AgentsStep = tuple[dict[Any, Any], dict[Any, float], dict[Any, bool], bool]


class EnvCopy:
    def __init__(
        self, env: Any, make: Callable[[], Any], number: int, config: Settings, hooks: Any
    ) -> None:
        self.env, self.number = env, number
        self.finished: list[Episode] = []
        self.policy_of: Callable[[Any, Any], str]  # Given the agent and the episode.
        self.skips_first_seed = False
        self._make, self._hooks = make, hooks
        self._horizon, self._is_soft = config.horizon, config.soft_horizon
        self._restarts = config.restart_failed_sub_environments
        self._failures = 0
        self._goes_on: tuple[Any, Any] | None = None  # Past a soft horizon.
        self.total, self.length = 0.0, 0

    def reset(self, seed: int | None = None) -> Any:
        """A seed begins anew, and seeds the episodes that follow too."""
        if seed is not None:
            self._rng, self._goes_on = np.random.default_rng(seed), None
            self._seed_spaces(seed)
            seed, self.skips_first_seed = None if self.skips_first_seed else seed, False
        reply, self._goes_on = self._goes_on, None
        while reply is None:
            try:
                reply = self.env.reset(**{} if seed is None else {"seed": seed})
            except Exception as error:
                if isinstance(error, TypeError) and "keyword argument 'seed'" in str(error):
                    raise TypeError(
                        f"{error}. As in gymnasium, write reset(self, *, seed=None, options=None)."
                    ) from error
                seed = self._replace(error)
                continue
            if not (isinstance(reply, tuple) and len(reply) == 2):
                raise TypeError(f"reset() must return (observation, info), not {show(reply)}.")
        self.total, self.length, self._seen = 0.0, 0, reply[0]
        self._started(*reply)
        return reply[0]

    def _seed_spaces(self, seed: int) -> None:
        """Environments draw from their own spaces, for an opponent's move or a start."""
        names = ("observation_space", "action_space", "observation_spaces", "action_spaces")
        for found in (getattr(self.env, name, None) for name in names):
            for space in found.values() if isinstance(found, dict) else [found]:
                if space is not None and hasattr(space, "seed"):
                    space.seed(seed := seed + 1)

    def _started(self, observation: Any, info: Any) -> None:
        if self._hooks is not None:
            self._hooks.episode_started(self.number, observation, info)

    def _replace(self, error: Exception) -> int:
        """Make the environment anew, if that is wanted. Return a seed for it."""
        self._failures += 1
        if not self._restarts or self._failures > _FAILURES_IN_A_ROW:
            self._failures = 0
            raise error
        notice(f"An environment raised {type(error).__name__}, and is being replaced: ", str(error))
        with suppress(Exception):
            self.close()
        self.env = self._make()
        return int(self._rng.integers(2**31))

    def _restart(self, error: Exception) -> None:
        """Begin the next episode in a new environment. The broken one counts for nothing."""
        seed = self._replace(error)
        while self._goes_on is None:
            try:
                self._goes_on = self.env.reset(seed=seed)
            except Exception as later:
                seed = self._replace(later)

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        """Return the observation, the reward, whether this is a true end, and whether any end."""
        try:
            reply = self.env.step(action)
        except Exception as error:
            self._restart(error)
            return self._seen, 0.0, False, True
        try:
            self._seen, reward, terminated, truncated, _ = reply
            reward = float(reward.item() if type(reward) is np.ndarray else reward)
        except (TypeError, ValueError):
            raise TypeError(
                "step() must return (observation, reward, terminated, truncated, info), with one "
                f"number as the reward, not {show(reply)}."
            ) from None
        is_over = self._account(action, reply, reward, terminated or truncated)
        return self._seen, reward, terminated, is_over

    def _account(self, action: Any, reply: Any, reward: float, has_ended: bool) -> bool:
        self.total += reward
        self.length += 1
        self._failures = 0
        if self._hooks is not None:
            self._hooks.stepped(self.number, action, *reply)
        if not has_ended and self.length != self._horizon:
            return False
        if self._is_soft and not has_ended:
            self._goes_on = reply[0], reply[4]
        self.finish()
        return True

    def finish(self, was_cut: bool = False) -> None:
        self.finished.append(Episode(self.total, self.length, self.number, self._agents(), was_cut))
        if self._hooks is not None:
            self._hooks.episode_ended(self.number)

    def _agents(self) -> tuple[tuple[Any, str, float], ...]:
        return ()

    # The same for samplers that take any number of agents.

    def reset_agents(self, seed: int | None = None) -> dict[Any, Any]:
        return {None: self.reset(seed)}

    def step_agents(self, actions: dict[Any, Any]) -> AgentsStep:
        observation, reward, terminated, is_over = self.step(actions[None])
        return {None: observation}, {None: reward}, {None: terminated} if is_over else {}, is_over

    def policy_id(self, agent: Any) -> str:
        return self.policy_of(agent, None)

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


class MultiAgentCopy(EnvCopy):
    """An agent keeps its policy for an episode. The episode's return is that of all agents."""

    def _started(self, observation: Any, info: Any) -> None:
        if not isinstance(observation, dict):
            raise TypeError(
                f"A MultiAgentEnv's reset() must return a dict by agent, not {show(observation)}."
            )
        self._policies, self._returns = dict[Any, str](), dict[Any, float]()
        serial = int(self._rng.integers(2**62))
        members: dict[str, Any] = {"id_": f"{serial:032x}", "episode_id": serial}
        members.update(module_for=self.policy_id, policy_for=self.policy_id)
        self._episode: Any = SimpleNamespace(**members)
        if self._hooks is not None:
            self._hooks.episode_started(self.number, observation, info, members)
            self._episode = self._hooks.episode(self.number)

    def policy_id(self, agent: Any) -> str:
        if agent not in self._policies:
            self._policies[agent] = self.policy_of(agent, self._episode)
        return self._policies[agent]

    def _agents(self) -> tuple[tuple[Any, str, float], ...]:
        return tuple((a, key, self._returns.get(a, 0.0)) for a, key in self._policies.items())

    def reset_agents(self, seed: int | None = None) -> dict[Any, Any]:
        return self.reset(seed)  # type: ignore[no-any-return]

    def step_agents(self, actions: dict[Any, Any]) -> AgentsStep:
        try:
            reply = self.env.step(actions)
        except Exception as error:
            self._restart(error)
            return {}, {}, {}, True
        try:
            observations, rewards, terminateds, truncateds, _ = reply
            rewards = {agent: float(np.asarray(reward).item()) for agent, reward in rewards.items()}
            is_terminal = terminateds["__all__"]
            has_ended = is_terminal or truncateds.get("__all__", False)
            observations = {**observations}
        except (TypeError, ValueError, AttributeError, KeyError):
            raise TypeError(
                "A MultiAgentEnv's step() must return five dicts by agent: observations, rewards, "
                f'terminateds with the key "__all__", truncateds and infos. It gave {show(reply)}.'
            ) from None
        ends = dict.fromkeys(self._policies, True) if is_terminal else {}
        ends.update((agent, False) for agent, is_set in truncateds.items() if is_set)
        ends.update((agent, True) for agent, is_set in terminateds.items() if is_set)
        for agent, reward in rewards.items():
            self.policy_id(agent)
            self._returns[agent] = self._returns.get(agent, 0.0) + reward
        is_over = self._account(actions, reply, sum(rewards.values()), has_ended)
        return observations, rewards, ends, is_over
