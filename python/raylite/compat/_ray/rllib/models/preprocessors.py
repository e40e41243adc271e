"""Flattens one observation, as models get it."""

from __future__ import annotations

from typing import Any

import numpy as np

from raylite.rllib._spaces import Spaces, _describe
from raylite.rllib._standalone import encode

__all__ = ["Preprocessor", "get_preprocessor"]


class Preprocessor:
    def __init__(self, obs_space: Any, options: Any = None) -> None:
        self._space = _describe(obs_space)
        self.shape = Spaces(self._space, {}, False).shape
        self.size = int(np.prod(self.shape))

    def transform(self, observation: Any) -> Any:
        return encode(self._space, observation)


def get_preprocessor(space: Any) -> type[Preprocessor]:
    return Preprocessor
