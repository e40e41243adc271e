"""The usual view of an Atari game: the last four frames, small and grey."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from raylite.rllib._networks import Array

_STACK = 4
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)


def prepared(env: Any, size: int, stacks: bool) -> Any:
    """Wrap a game, unless it shows its RAM or its user has already changed its frames."""
    shape = env.observation_space.shape
    is_screen = len(shape) > 1 and shape == env.unwrapped.observation_space.shape
    return Frames(env, size, _STACK if stacks else 1) if is_screen else env


class Frames(gymnasium.Wrapper):  # type: ignore[misc]
    def __init__(self, env: Any, size: int, depth: int) -> None:
        super().__init__(env)
        height, width = env.observation_space.shape[:2]
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size, depth), np.uint8)
        self._rows, self._columns = _averaging(height, size), _averaging(width, size).T
        self._repeats = 4 if getattr(env.unwrapped, "_frameskip", None) == 1 else 1
        self._stack: Array = np.zeros((size, size, depth), np.uint8)

    def _shrink(self, screen: Array) -> Array:
        grey = screen @ _LUMINANCE if screen.ndim == 3 else screen.astype(np.float32)
        return np.asarray(self._rows @ grey @ self._columns + 0.5, np.uint8)[..., None]

    def reset(self, **options: Any) -> tuple[Array, Any]:
        screen, info = self.env.reset(**options)
        self._stack = self._shrink(screen).repeat(self._stack.shape[2], 2)
        return self._stack, info

    def step(self, action: int) -> tuple[Array, float, bool, bool, Any]:
        screens, total = [], 0.0
        for _ in range(self._repeats):
            screen, reward, terminated, truncated, info = self.env.step(action)
            screens.append(screen)
            total += reward
            if terminated or truncated:
                break
        if len(screens) > 1:  # Some games draw a sprite only in every other frame.
            screen = np.maximum(screen, screens[-2])
        self._stack = np.concatenate([self._stack[..., 1:], self._shrink(screen)], 2)
        return self._stack, total, terminated, truncated, info


def _averaging(before: int, after: int) -> Array:
    """Return the matrix that resizes a line by the mean over each new pixel's area."""
    edges, old = np.linspace(0, before, after + 1)[:, None], np.arange(before)
    overlap = np.minimum(edges[1:], old + 1) - np.maximum(edges[:-1], old)
    return np.asarray(overlap.clip(0) * after / before, np.float32)
