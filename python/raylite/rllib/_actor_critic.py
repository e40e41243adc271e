"""The stochastic policy with a value function that PPO and A3C share."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from raylite.rllib._env_runner import Fragment
from raylite.rllib._networks import Array, Constant, Joined, Model, RunningMeanStd, side_by_side
from raylite.rllib._policy import Policy, State
from raylite.rllib._returns import advantages

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)
_CHUNK = 1024  # Bounds the memory that a batch of images takes.


class Categorical:
    """Distributions over actions, by their logits, and the taken actions' log-probabilities."""

    def __init__(self, logits: Array, actions: Array) -> None:
        shifted = logits.T - logits.T.max(0)  # One column for each sample.
        self._logs = shifted - np.log(np.exp(shifted).sum(0))
        self._chances = np.exp(self._logs)
        self._taken = np.arange(logits.shape[1])[:, None] == actions
        self.log_probability: Array = (self._logs * self._taken).sum(0)
        self.entropy: Array = -(self._chances * self._logs).sum(0)

    def gradient(self, of_log_probability: Array, of_entropy: float) -> Array:
        """Return the loss's gradient by the logits, given its gradients by the two attributes."""
        gradient: Array = (self._taken - self._chances) * of_log_probability
        if of_entropy:
            gradient -= of_entropy * self._chances * (self._logs + self.entropy)
        return gradient.T


class Gaussian:
    """Like `Categorical`, for continuous actions. The parameters are means, then log deviations."""

    def __init__(self, parameters: Array, actions: Array) -> None:
        size = actions.shape[1]
        means, logs = parameters.T[:size], parameters.T[size:]
        self._precision = np.exp(-logs)
        self._scores = (actions.T - means) * self._precision
        self.log_probability: Array = -(0.5 * self._scores**2 + logs + _LOG_ROOT_TAU).sum(0)
        self.entropy: Array = (logs + (0.5 + _LOG_ROOT_TAU)).sum(0)

    def gradient(self, of_log_probability: Array, of_entropy: float) -> Array:
        of_means = self._scores * self._precision * of_log_probability
        of_logs = (self._scores**2 - 1) * of_log_probability + of_entropy
        return np.concatenate([of_means, of_logs]).T


class SampleBatch(NamedTuple):
    """A fragment's steps, flattened, with their advantages and returns."""

    observations: Array
    actions: Array
    log_probabilities: Array
    advantages: Array
    returns: Array


class ActorCritic(Policy):
    """The value function predicts standardised returns, so that rewards may have any scale."""

    def build(self) -> dict[str, Model]:
        size = self.spaces.action_size
        self.returns = RunningMeanStd(())
        self._spread = None if self.spaces.is_discrete else Constant(size)
        is_shared = self.config.model["vf_share_layers"]
        if self.spaces.has_images if is_shared is None else is_shared:
            self.actor = self.new_model(size + 1, 0.01)
            parts = [(self.actor, size + 1)]
        else:
            self.actor = self.new_model(size, 0.01)
            parts = [(self.actor, size), (self.new_model(1, 1.0), 1)]
        # The columns are the logits or means, the value, and any logarithms of deviations.
        self.model = Joined(parts if self._spread is None else [*parts, (self._spread, size)])
        return {"model": self.model}

    def explore(self, inputs: Array, rng: np.random.Generator, noise: Array) -> Array:
        outputs = self.actor.predict(inputs)[:, : self.spaces.action_size]
        if self._spread is None:
            return np.asarray((outputs + rng.gumbel(size=outputs.shape)).argmax(1))
        drawn = rng.standard_normal(outputs.shape, np.float32)
        return np.asarray(outputs + np.exp(self._spread.get_weights()) * drawn)

    def read(self, outputs: Array, actions: Array) -> tuple[Categorical | Gaussian, Array]:
        """Split the model's outputs into the distributions and the standardised values."""
        size = self.spaces.action_size
        if self._spread is None:
            return Categorical(outputs[:, :size], actions), outputs[:, size]
        parameters = side_by_side([outputs[:, :size], outputs[:, size + 1 :]])
        return Gaussian(parameters, actions), outputs[:, size]

    def backward(self, of_parameters: Array, of_values: Array) -> Array:
        size = self.spaces.action_size
        blocks = [of_parameters[:, :size], of_values[:, None], of_parameters[:, size:]]
        return self.model.backward(side_by_side(blocks))

    def postprocess(self, fragment: Fragment) -> SampleBatch:
        seen, count = fragment.observations, fragment.rewards.size
        chunks = (self.preprocess(seen[at : at + _CHUNK]) for at in range(0, len(seen), _CHUNK))
        outputs = np.concatenate([self.model.predict(chunk) for chunk in chunks])
        values = outputs[:, self.spaces.action_size] * self.returns.deviation + self.returns.mean
        gains = advantages(fragment, values, self.config.gamma, self.config.lambda_).ravel()
        distribution, _ = self.read(outputs[:count], fragment.actions)
        logs = distribution.log_probability
        return SampleBatch(seen[:count], fragment.actions, logs, gains, gains + values[:count])

    def standardized(self, returns: Array) -> Array:
        return np.asarray((returns - self.returns.mean) / self.returns.deviation)

    def get_state(self) -> State:
        return {**super().get_state(), "returns": self.returns.state.copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.returns.set_state(state["returns"])
