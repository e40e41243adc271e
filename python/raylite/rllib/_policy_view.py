"""One policy of an algorithm, as users act with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from raylite._base.validators import show
from raylite.rllib import _recurrent
from raylite.rllib._networks import Array
from raylite.rllib._policy import Policy, State
from raylite.rllib._standalone import encode


class PolicyView:
    def __init__(
        self, policy: Policy, rng: np.random.Generator, noise: Callable[[], float]
    ) -> None:
        self._policy, self._rng, self._noise = policy, rng, noise
        self.config = policy.config

    @property
    def model(self) -> Any:
        """The user's own model, if it is the whole policy or the actor."""
        module = getattr(self._policy.actor, "_module", None)
        if module is None or self.config.model["custom_model"] is None:
            raise AttributeError(
                "Only a custom model is a PyTorch module. Use get_weights(), or get_module()."
            )
        return next(module.children()) if self._policy._joint else module

    def is_recurrent(self) -> bool:
        return bool(self._policy.memory_size)

    def get_initial_state(self) -> list[Array]:
        """For a recurrent policy, the hidden state and the cell state of each LSTM."""
        size = self._policy.memory_size - _recurrent.ACTION - self._policy.spaces.action_size
        if size <= 0:
            return []
        return list(np.zeros(size, np.float32).reshape(-1, self.config.model["lstm_cell_size"]))

    def compute_single_action(
        self,
        obs: Any,
        state: list[Array] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = None,
    ) -> tuple[Any, list[Array], dict[str, Any]]:
        """Return the action, the state for the next call, and an empty dict."""
        policy, spaces = self._policy, self._policy.spaces
        try:
            batch = encode(spaces.observations, obs)[None]
        except (ValueError, TypeError, LookupError) as error:
            hint = "Note that reset() returns (observation, info)."
            if spaces.is_atari:
                hint = "Take Atari frames from make_env(), which shrinks and stacks them."
            raise ValueError(f"Cannot act on {show(obs)}. {error} {hint}") from None
        memory = self._memory(state, prev_action, prev_reward) if policy.memory_size else None
        explores = self.config.explore if explore is None else explore
        noise = np.full(1, self._noise()) if explores else None
        actions = policy.act(policy.preprocess(batch, memory), self._rng, noise, explores)
        if memory is not None:
            later = policy.memory_after(actions)[0, _recurrent.ACTION + spaces.action_size :]
            state = list(later.reshape(-1, self.config.model["lstm_cell_size"]))
        return spaces.for_env(actions)[0], state or [], {}

    def _memory(self, state: Any, action: Any, reward: float | None) -> Array:
        initial, spaces = self.get_initial_state(), self._policy.spaces
        if state is not None and len(state) and not any(map(np.any, state)):
            state = initial  # Older programs begin with two vectors of zeros, of RLlib's size.
        if state is None or np.shape(state) != np.shape(initial):
            raise ValueError(
                f"This policy has an LSTM, so it needs a state of the shape {np.shape(initial)}, "
                f"not {show(state)}. Begin an episode with state = get_policy().get_initial_state()"
                ", and call: action, state, _ = compute_single_action(observation, state)."
            )
        taken = np.zeros(spaces.action_size) if action is None else spaces.encode_action(action)
        return np.concatenate([[0, reward or 0], taken, *state], dtype=np.float32)[None]

    def get_weights(self) -> State:
        """Return the arrays by name, with the statistics of preprocessing."""
        return self._policy.get_state()

    def set_weights(self, weights: State) -> None:
        require_same_shapes(weights, self.get_weights(), "These weights")
        self._policy.set_state(weights)

    get_state, set_state = get_weights, set_weights


def require_same_shapes(given: State, own: State, what: str) -> None:
    theirs, ours = ({name: np.shape(a) for name, a in state.items()} for state in (given, own))
    for name in sorted(ours.keys() | theirs.keys(), key=lambda name: "policy" not in name):
        if theirs.get(name) != ours.get(name):
            raise ValueError(
                f"{what} do not fit: {name} has the shape {theirs.get(name)} there and "
                f"{ours.get(name)} here. Use the same algorithm, environment, model and "
                "observation_filter, as from_checkpoint() does."
            )
