"""A policy as RLlib's `RLModule`, which `get_module()` returns.

Everything here answers in PyTorch tensors if it is given them, and otherwise in NumPy arrays.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from raylite.rllib._distributions import distribution
from raylite.rllib._networks import Array
from raylite.rllib._spaces import Spaces
from raylite.rllib._standalone import greedy, leaves
from raylite.rllib.core.columns import Columns


def module_of(policy: Any, noise: Callable[[], float] = float) -> Any:
    """Return the user's own `TorchRLModule`, if the policy has one, and else a view of it."""
    joint = getattr(policy.actor, "_module", None)
    return getattr(joint, "rl_module", None) or PolicyModule(policy, noise)


def _array(given: Any) -> Array:
    return np.asarray(given.detach().cpu() if _is_tensor(given) else given)


def _is_tensor(given: Any) -> bool:
    if isinstance(given, (dict, tuple)):
        return any(map(_is_tensor, given.values() if isinstance(given, dict) else given))
    return hasattr(given, "detach")


def _answer(array: Array, as_tensor: bool) -> Any:
    return sys.modules["torch"].from_numpy(np.array(array, order="C")) if as_tensor else array


class ActionDistribution:
    """Actions in a Box are on a scale of -1 to 1, as the model gives them."""

    _spaces: ClassVar[Spaces]
    _squashes: ClassVar[bool]

    def __init__(self, logits: Any, is_greedy: bool = False) -> None:
        self._logits, self._is_greedy = logits, is_greedy
        self._as_tensor, parameters = _is_tensor(logits), _array(logits)
        self._batch_shape = parameters.shape[:-1]
        self._parameters = parameters.reshape(-1, parameters.shape[-1])

    @classmethod
    def of(cls, spaces: Spaces, squashes: bool = False) -> type[ActionDistribution]:
        return type(cls.__name__, (cls,), {"_spaces": spaces, "_squashes": squashes})

    @classmethod
    def from_logits(cls, logits: Any) -> ActionDistribution:
        return cls(logits)

    def to_deterministic(self) -> ActionDistribution:
        return type(self)(self._logits, True)

    def sample(self) -> Any:
        """Draw from `numpy.random`, or else take the likeliest actions."""
        space, size, is_real = self._spaces.actions, self._spaces.action_size, self._spaces.is_real
        scores, logs = np.split(self._parameters, [size], 1)
        if not self._is_greedy:
            noise = np.random.gumbel(size=scores.shape)
            noise[:, is_real] = np.exp(logs) * np.random.standard_normal(logs.shape)
            scores = (scores + noise).astype(np.float32)
        rows = greedy(space, np.tanh(scores) if self._squashes else scores)
        return self._structured(space, list(rows.reshape(len(rows), -1).T))

    def logp(self, value: Any) -> Any:
        return self._statistic("log_probability", self._columns(self._spaces.actions, value))

    def entropy(self) -> Any:
        scores = self._parameters[:, : self._spaces.action_size]
        return self._statistic("entropy", greedy(self._spaces.actions, scores))

    def _statistic(self, name: str, actions: Array) -> Any:
        if self._squashes:
            raise NotImplementedError("Actions that pass through tanh can only be sampled here.")
        found = getattr(distribution(self._spaces.actions, self._parameters, actions), name)
        return _answer(found.reshape(self._batch_shape), self._as_tensor)

    def _structured(self, space: dict[str, Any], columns: list[Array]) -> Any:
        if space["kind"] in ("tuple", "nested"):
            parts = {key: self._structured(part, columns) for key, part in space["parts"]}
            return tuple(parts.values()) if space["kind"] == "tuple" else parts
        count = sum(len(leaf.get("low", [0])) for leaf in leaves(space))
        block = np.column_stack([columns.pop(0) for _ in range(count)])
        block = block.astype(np.float32 if space["kind"] == "box" else np.int64)
        return _answer(
            block.reshape((*self._batch_shape, *space.get("shape", ()))), self._as_tensor
        )

    def _columns(self, space: dict[str, Any], value: Any) -> Array:
        if space["kind"] in ("tuple", "nested"):
            return np.hstack([self._columns(part, value[key]) for key, part in space["parts"]])
        return _array(value).reshape(len(self._parameters), -1)


class PolicyModule:
    """It preprocesses observations as training does, and always has the latest weights."""

    def __init__(self, policy: Any, noise: Callable[[], float]) -> None:
        self._policy, self._noise = policy, noise

    def forward_inference(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Map `batch["obs"]` to "action_dist_inputs": logits, or means and then log deviations.

        DQN's are its values. It, DDPG and TD3 also give the greedy "actions". An LSTM takes
        observations of the shape (batch, time, ...) with "state_in", and gives "state_out".
        """
        if not isinstance(batch, dict) or Columns.OBS not in batch:
            raise TypeError("A module takes a dict such as {'obs': a batch of observations}.")
        policy, as_tensor = self._policy, _is_tensor(batch[Columns.OBS])
        if policy.memory_size:
            return self._unroll(batch, as_tensor)
        inputs, outputs = policy.preprocess(self._encoded(batch[Columns.OBS])), {}
        if hasattr(policy, "distribution_inputs"):
            outputs[Columns.ACTION_DIST_INPUTS] = policy.distribution_inputs(inputs)
        if policy.is_deterministic:
            outputs[Columns.ACTIONS] = policy.exploit(inputs)
        return {name: _answer(array, as_tensor) for name, array in outputs.items()}

    def forward_exploration(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The same, but any "actions" have the noise of training, drawn from `numpy.random`."""
        outputs, policy = self.forward_inference(batch), self._policy
        if policy.is_deterministic:
            inputs = policy.preprocess(self._encoded(batch[Columns.OBS]))
            rng = np.random.default_rng(np.random.randint(2**31))
            actions = policy.explore(inputs, rng, np.full(len(inputs), self._noise()))
            outputs[Columns.ACTIONS] = _answer(actions, _is_tensor(batch[Columns.OBS]))
        return outputs

    def _encoded(self, observations: Any, lead: int = 1) -> Array:
        """Take observations as the environment gives them, or flat and one-hot already."""
        spaces = self._policy.spaces
        if not isinstance(observations, (dict, tuple)):
            observations = _array(observations)
            if observations.ndim > lead and observations.shape[lead:] == spaces.shape:
                return np.asarray(observations.reshape(-1, *spaces.shape))
        try:
            return np.asarray(self._policy.encode(_unbatched(observations, lead)))
        except (ValueError, TypeError, LookupError) as error:
            axes = "batch" if lead == 1 else "batch and time"
            raise ValueError(f"batch['obs'] must begin with axes for {axes}. {error}") from None

    def _unroll(self, batch: dict[str, Any], as_tensor: bool) -> dict[str, Any]:
        policy, settings = self._policy, self._policy.config.model
        if settings["lstm_use_prev_action"] or settings["lstm_use_prev_reward"]:
            raise ValueError("This LSTM takes actions or rewards too. Use compute_single_action().")
        if Columns.STATE_IN not in batch:
            raise ValueError("An LSTM needs batch['state_in']. Begin with get_initial_state().")
        memory = _array(batch[Columns.STATE_IN]["h"]).reshape(-1, policy.memory_size)
        seen = self._encoded(batch[Columns.OBS], 2).reshape(len(memory), -1, *policy.spaces.shape)
        steps = []
        for step in seen.swapaxes(0, 1):
            steps.append(policy.distribution_inputs(policy.preprocess(step, memory)))
            scores = steps[-1][:, : policy.spaces.action_size]
            memory = policy.memory_after(greedy(policy.spaces.actions, scores))
        return {
            Columns.ACTION_DIST_INPUTS: _answer(np.stack(steps, 1), as_tensor),
            Columns.STATE_OUT: {"h": _answer(memory, as_tensor)},
        }

    def is_stateful(self) -> bool:
        return bool(self._policy.memory_size)

    def get_initial_state(self) -> dict[str, Array]:
        return {"h": np.zeros(self._policy.memory_size, np.float32)} if self.is_stateful() else {}

    def get_inference_action_dist_cls(self) -> type[ActionDistribution]:
        return ActionDistribution.of(self._policy.spaces, self._policy.squashes)

    get_exploration_action_dist_cls = get_train_action_dist_cls = get_inference_action_dist_cls

    def get_state(self) -> dict[str, Array]:
        return dict(self._policy.get_state())

    def set_state(self, state: dict[str, Array]) -> None:
        self._policy.set_state(state)


def _unbatched(batch: Any, lead: int) -> list[Any]:
    if isinstance(batch, dict):
        return [
            dict(zip(batch, row, strict=True)) for row in _unbatched(tuple(batch.values()), lead)
        ]
    if isinstance(batch, tuple):
        return list(zip(*(_unbatched(part, lead) for part in batch), strict=True))
    array = _array(batch)
    return list(array.reshape((-1, *array.shape[lead:])))
