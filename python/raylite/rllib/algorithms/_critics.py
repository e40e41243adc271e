"""The critics of actions in a Box, which DDPG, TD3 and SAC share.

With `twin_q` there are two, and the lesser of their values counts. That keeps the actor from
climbing the errors of one.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from raylite.rllib._networks import Array, Model, side_by_side
from raylite.rllib._returns import Transitions
from raylite.rllib.algorithms._apex import ValuePolicy

NAMES = ("critic", "twin_critic")


class CriticPolicy(ValuePolicy):
    squashes = True

    def require_plain_model(self, algorithm: str) -> None:
        if self._joint is not None:
            raise ValueError(
                f"{algorithm} makes several networks, so its custom_model must be a plain "
                "torch.nn.Module. RLlib's kinds work with PPO, APPO, IMPALA, A2C and A3C."
            )

    def require_bounded_box(self, algorithm: str) -> None:
        spaces = self.spaces
        if not spaces.is_box:
            raise ValueError(f"{algorithm} needs a Box of actions. For others, use DQN or PPO.")
        if not np.isfinite([spaces.actions["low"], spaces.actions["high"]]).all():
            raise ValueError(f"{algorithm} needs finite bounds on actions. Set them, or use PPO.")
        if spaces.has_images:
            raise ValueError(f"{algorithm}'s critic of a Box takes vectors, not images. Use PPO.")

    def build_critics(self, settings: dict[str, Any]) -> dict[str, Model]:
        shape = (math.prod(self.spaces.shape) + self.spaces.action_size,)
        names = NAMES[: 1 + self.config.twin_q]
        self.critics = {name: self.new_model(1, 0.1, shape, settings) for name in names}
        return self.critics

    def random_actions(self, count: int, rng: np.random.Generator) -> Array:
        return rng.uniform(-1, 1, (count, self.spaces.action_size)).astype(np.float32)

    def values(self, inputs: Array, actions: Array) -> Array:
        pairs = _pair(inputs, actions)
        first, *others = (critic.predict(pairs)[:, 0] for critic in self.critics.values())
        return np.minimum(first, others[0]) if others else first

    def slopes(self, inputs: Array, actions: Array, count: int = 2) -> tuple[Array, Array]:
        """Return the least value among the first `count` critics, and its gradient by actions."""
        pairs, critics = _pair(inputs, actions), list(self.critics.values())[:count]
        values = [critic.forward(pairs) for critic in critics]
        is_first = (values[0] <= values[-1]).astype(np.float32)
        gradient = critics[0].input_gradient(is_first)
        if len(critics) > 1:
            gradient += critics[1].input_gradient(1 - is_first)
        return np.minimum(values[0], values[-1])[:, 0], gradient[:, -actions.shape[1] :]

    def critic_gradients(
        self, batch: Transitions, weights: Array, targets: Array
    ) -> tuple[dict[str, Array], Array, float]:
        """Differentiate each critic's loss. Return also the last one's errors and loss."""
        pairs, gradients = _pair(batch.observations, batch.actions), {}
        for name, critic in self.critics.items():
            errors = critic.forward(pairs)[:, 0] - targets
            loss, of_values = self.loss(errors, weights)
            gradients[name] = critic.backward(of_values[:, None])
        return gradients, errors, loss


def _pair(inputs: Array, actions: Array) -> Array:
    return side_by_side([inputs.reshape(len(inputs), -1), actions])
