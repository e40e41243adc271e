"""The stochastic policy with a value function that the on-policy algorithms share."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from raylite.rllib import _recurrent
from raylite.rllib._distributions import Distribution, distribution
from raylite.rllib._fragments import Fragment
from raylite.rllib._networks import (
    MLP,
    Array,
    Constant,
    Joined,
    Model,
    RunningMeanStd,
    side_by_side,
)
from raylite.rllib._policy import Policy, State
from raylite.rllib._recurrent import Columns, Recurrent
from raylite.rllib._returns import advantages
from raylite.rllib._standalone import greedy, leaves, to_bounds

_CHUNK = 1 << 18  # The most inputs that are preprocessed at once, which matters for images.


class SampleBatch(NamedTuple):
    """Steps to learn from. A recurrent policy's are in the order in which each agent took them."""

    observations: Array
    memory: Array
    actions: Array
    parameters: Array  # Of the distributions before learning, as are the next.
    log_probabilities: Array
    advantages: Array
    returns: Array

    def rows(self, rows: Array) -> SampleBatch:
        return SampleBatch(*[column.take(rows, 0) for column in self])


class ActorCritic(Policy):
    """The value function predicts standardised returns, so that rewards may have any scale.

    The columns of `model` are the logits or means, the logarithms of deviations if they depend on
    the observation, the value, and those logarithms if they do not.
    """

    def build(self) -> dict[str, Model]:
        settings, size = self.config.model, self._size
        self.returns = RunningMeanStd(())
        self._is_real = self.spaces.is_real
        self._reals = reals = int(self._is_real.sum())
        is_free = reals and settings["free_log_std"] and self._joint is None
        self._spread = Constant(reals) if is_free else None
        self._value = width = size if is_free else size + reals
        self._logs = slice(size + 1, None) if is_free else slice(size, width)
        self._lstms: list[Recurrent] = []
        is_shared = settings["vf_share_layers"]
        if self._joint or (self.spaces.has_images if is_shared is None else is_shared):
            self.actor = self._new_part(width + 1, 0.01)
            parts = [(self.actor, width + 1)]
        else:
            self.actor = self._new_part(width, 0.01)
            parts = [(self.actor, width), (self._new_part(1, 1.0), 1)]
        self.model = Joined(parts if self._spread is None else [*parts, (self._spread, reals)])
        return {"model": self.model}

    def _new_part(self, outputs: int, last_gain: float) -> Model:
        settings = self.config.model
        if not settings["use_lstm"]:
            return self.new_model(outputs, last_gain)
        if self._joint is not None:
            raise ValueError(
                "use_lstm cannot wrap a TorchModelV2 or a TorchRLModule. Give a plain "
                "torch.nn.Module as custom_model, or use the built-in model."
            )
        size, first_state = settings["lstm_cell_size"], _recurrent.ACTION + self._size
        extras = [_recurrent.REWARD] if settings["lstm_use_prev_reward"] else []
        extras += range(_recurrent.ACTION, first_state) if settings["lstm_use_prev_action"] else []
        start = self.memory_size or first_state
        self.memory_size = start + 2 * size
        columns = Columns(extras, slice(start, self.memory_size))
        parts = self.new_model(4 * size, 1.0), MLP([size, outputs], "tanh", last_gain, self._rng)
        self._lstms.append(
            Recurrent(parts, self._shape, columns, settings["max_seq_len"], self._rng)
        )
        return self._lstms[-1]

    # Acting.

    def _outputs(self, inputs: Array) -> Array:
        """Run the actor. A critic with a memory must see every step too."""
        return (self.model if self._lstms else self.actor).predict(inputs)

    def exploit(self, inputs: Array) -> Array:
        scores = self.masked(self._outputs(inputs)[:, : self._size], inputs)
        return np.asarray(greedy(self.spaces.actions, scores))

    def explore(self, inputs: Array, rng: np.random.Generator, noise: Array) -> Array:
        outputs = self._outputs(inputs)
        scores = self.masked(outputs[:, : self._size], inputs)
        if not self._reals:  # The largest of the logits plus Gumbel noise is a draw from them.
            return np.asarray(greedy(self.spaces.actions, scores + rng.gumbel(size=scores.shape)))
        logs = outputs[:, self._logs] if self._spread is None else self._spread.get_weights()
        drawn: Array = np.exp(logs) * rng.standard_normal((len(scores), self._reals), np.float32)
        if self._reals < self._size:
            drawn, normal = rng.gumbel(size=scores.shape), drawn
            drawn[:, self._is_real] = normal
        return np.asarray(greedy(self.spaces.actions, scores + drawn))

    def memory_after(self, actions: Array) -> Array:
        if not self._lstms:
            return super().memory_after(actions)
        actions = actions.reshape(len(actions), -1)
        blocks: list[Any] = [np.zeros((len(actions), _recurrent.ACTION))]
        for part in leaves(self.spaces.actions):
            own, actions = np.split(actions, [len(part.get("low", [0]))], 1)
            if "low" in part:  # As the environment got it, which is what a user can give back.
                blocks.append([self.spaces.encode_action(a, part) for a in to_bounds(part, own)])
            else:
                blocks.append(own == np.arange(part["n"]))
        return np.concatenate(blocks + [lstm.state for lstm in self._lstms], 1, dtype=np.float32)

    def distribution_inputs(self, inputs: Array) -> Array:
        return self.read(self.model.predict(inputs), inputs)[0]

    # Learning.

    def read(self, outputs: Array, inputs: Array) -> tuple[Array, Array]:
        """Split the model's outputs into distributions' parameters and standardised values."""
        parameters = self.masked(outputs[:, : self._size], inputs)
        if self._reals:
            parameters = side_by_side([parameters, outputs[:, self._logs]])
        return parameters, outputs[:, self._value]

    def distribution(self, parameters: Array, actions: Array) -> Distribution:
        return distribution(self.spaces.actions, parameters, actions)

    def backward(self, of_parameters: Array, of_values: Array) -> Array:
        at = self._value
        blocks = [of_parameters[:, :at], of_values[:, None], of_parameters[:, at:]]
        return self.model.backward(side_by_side(blocks))

    def assess(self, fragment: Fragment) -> tuple[Array, Array, Array]:
        """Return each step's parameters and log-probability, and each observation's value."""
        seen, found, size = (
            fragment.observations,
            [],
            max(1, _CHUNK // fragment.observations[0].size),
        )
        for at in range(0, len(seen), size):
            inputs = self.preprocess(seen[at : at + size], fragment.memory[at : at + size])
            found.append(self.read(self.model.predict(inputs), inputs))
        parameters, values = map(np.concatenate, zip(*found, strict=True))
        parameters = parameters[: fragment.rewards.size]
        logs = self.distribution(parameters, fragment.actions).log_probability
        return parameters, logs, values * self.returns.deviation + self.returns.mean

    def postprocess(self, fragment: Fragment) -> SampleBatch:
        parameters, logs, values = self.assess(fragment)
        lambda_ = self.config.lambda_ if self.config.use_gae else 1.0
        gains = advantages(fragment, values, self.config.gamma, lambda_).ravel()
        return self.as_batch(fragment, parameters, logs, gains, gains + values[: len(gains)])

    def as_batch(self, fragment: Fragment, *columns: Array) -> SampleBatch:
        count = fragment.rewards.size
        seen, memory = fragment.observations[:count], fragment.memory[:count]
        batch = SampleBatch(seen, memory, fragment.actions, *columns)
        if self._lstms:
            batch = batch.rows(np.arange(count).reshape(fragment.rewards.shape).T.ravel())
            follows = np.roll(~fragment.ended.T, 1, 1)
            follows[:, 0] = False
            batch.memory[:, _recurrent.FOLLOWS] = follows.ravel()
        return batch

    def sequences(self, count: int) -> Array:
        """Number a batch's rows, with one column for each sequence. The last is filled up."""
        length = self.config.model["max_seq_len"] if self._lstms else 1
        return np.arange(-(-count // length) * length).reshape(-1, length).T % count

    def standardized(self, returns: Array) -> Array:
        return np.asarray((returns - self.returns.mean) / self.returns.deviation)

    def get_state(self) -> State:
        return {**super().get_state(), "returns": self.returns.state.copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.returns.set_state(state["returns"])
