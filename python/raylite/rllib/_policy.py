"""What acts in an environment: preprocessing and models. Each algorithm has a subclass."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from raylite.rllib._layers import Network, plan
from raylite.rllib._networks import MLP, Array, Model, RunningMeanStd
from raylite.rllib._settings import Settings
from raylite.rllib._spaces import Spaces
from raylite.rllib._standalone import CLIP, encode, greedy

State = dict[str, Array]
DEFAULT_POLICY = "default_policy"
_FORBIDDEN = np.float32(-1e9)  # The logit of a masked action. Infinity would make entropies NaN.


class Policy:
    """Until `Spaces.for_env`, actions are indexes, vectors on a scale of -1 to 1, or both."""

    actor: Model  # The first outputs of this model decide the greedy action.
    squashes = False  # Whether the actor's outputs pass through tanh.
    is_deterministic = False  # Whether it has no distribution of actions, but only added noise.
    memory_size = 0  # See _recurrent.py.

    def __init__(
        self, spaces: Spaces, config: Settings, rng: np.random.Generator, on_gpu: bool
    ) -> None:
        self.spaces = spaces.normalized() if self.squashes else spaces
        self.config = config
        self._rng = rng
        self._on_gpu = on_gpu
        self._size, self._mask, self._shape = spaces.action_size, spaces.mask, spaces.shape
        self._dtype = np.uint8 if spaces.has_bytes else np.float32
        # A model of RLlib's kinds is the whole policy, and takes observations as they are.
        self._joint = getattr(config.model["custom_model"], "_joint", None)
        self._is_divided = spaces.has_bytes and self._joint is None
        wanted = config.observation_filter
        if wanted == "auto":
            is_raw = spaces.has_images or spaces.has_bytes or self._joint is not None
            wanted = (
                "NoFilter" if is_raw or spaces.observations["kind"] != "box" else "MeanStdFilter"
            )
        self.filter = RunningMeanStd(spaces.shape) if wanted == "MeanStdFilter" else None
        self.models = self.build()

    def build(self) -> dict[str, Model]:
        raise NotImplementedError

    def explore(self, inputs: Array, rng: np.random.Generator, noise: Array) -> Array:
        """Choose actions for training. Only a deterministic policy uses `noise`."""
        raise NotImplementedError

    def exploit(self, inputs: Array) -> Array:
        outputs = self.masked(self.actor.predict(inputs)[:, : self._size], inputs)
        return np.asarray(
            greedy(self.spaces.actions, np.tanh(outputs) if self.squashes else outputs)
        )

    def act(self, inputs: Array, rng: np.random.Generator, noise: Any, explores: bool) -> Array:
        return self.explore(inputs, rng, noise) if explores else self.exploit(inputs)

    def masked(self, scores: Array, inputs: Array) -> Array:
        """Rule out the actions that the observations forbid. A mask of zeros forbids nothing."""
        if self._mask is None:
            return scores
        allowed = inputs[:, self._mask] != 0
        return np.where(allowed | ~allowed.any(1, keepdims=True), scores, _FORBIDDEN)

    def memory_after(self, actions: Array) -> Array:
        """Return the memory that the latest actions leave, all but their rewards."""
        return np.zeros((len(actions), 0), np.float32)

    def encode(self, observations: list[Any]) -> Array:
        """Stack observations as the environment gave them."""
        space = self.spaces.observations
        if space.get("shape") and np.shape(observations[0]) == self._shape:
            return np.array(observations, self._dtype)
        return np.array([encode(space, each) for each in observations], self._dtype)

    def preprocess(self, observations: Array, memory: Array | None = None) -> Array:
        inputs: Array = np.asarray(observations, np.float32)
        if self.filter is not None:
            inputs = (inputs - self.filter.mean) / self.filter.deviation
            inputs = np.minimum(np.maximum(inputs, -CLIP), CLIP)
            if self._mask is not None:
                inputs[:, self._mask] = observations[:, self._mask]
        elif self._is_divided:
            inputs = inputs / np.float32(255)
        if not self.memory_size:
            return inputs
        if memory is None:
            memory = np.zeros((len(inputs), self.memory_size), np.float32)
        return np.concatenate([inputs.reshape(len(inputs), -1), memory], 1)

    def new_model(
        self,
        outputs: int,
        last_gain: float,
        shape: tuple[int, ...] | None = None,
        settings: dict[str, Any] | None = None,
    ) -> Model:
        """`settings` are changes to those of `config.model`."""
        settings, shape = {**self.config.model, **(settings or {})}, shape or self.spaces.shape
        if (custom := settings["custom_model"]) is None:
            layers = plan(shape, outputs, settings)
            kinds = {layer.activation for layer in layers[:-1]} or {settings["fcnet_activation"]}
            network: MLP | Network
            if len(shape) != 3 and len(kinds) == 1 and kinds != {"elu"}:
                sizes = [layers[0].inputs, *(layer.outputs for layer in layers)]
                network = MLP(sizes, kinds.pop(), last_gain, self._rng)
            else:
                network = Network(layers, last_gain, self._rng)
            if not self._on_gpu:
                return network

        from raylite.rllib import _torch

        if custom is None:
            return _torch.GPUTwin(network, layers)
        if self._joint is not None:
            make = partial(self._joint, self.spaces, self.config)
        else:
            make = partial(custom, shape, outputs, **settings["custom_model_config"])
        return _torch.TorchModel(make, outputs, int(self._rng.integers(2**31)), self._on_gpu)

    def get_state(self) -> State:
        state = {name: model.get_weights() for name, model in self.models.items()}
        return state if self.filter is None else {**state, "filter": self.filter.state.copy()}

    def set_state(self, state: State) -> None:
        for name, model in self.models.items():
            model.set_weights(state[name])
        if self.filter is not None:
            self.filter.set_state(state["filter"])


class Policies(dict[str, Any]):
    """The policies of a run, by id. If there are several, their arrays are named "id/name"."""

    def prefix(self, policy_id: str) -> str:
        return f"{policy_id}/" if len(self) > 1 else ""

    def get_state(self) -> State:
        states = ((self.prefix(key), policy.get_state()) for key, policy in self.items())
        return {prefix + name: array for prefix, state in states for name, array in state.items()}

    def set_state(self, state: State) -> None:
        for key, policy in self.items():
            prefix = self.prefix(key)
            policy.set_state(
                {n[len(prefix) :]: a for n, a in state.items() if n.startswith(prefix)}
            )
