"""The stand-in for a model that Ray's examples train."""

from __future__ import annotations

import math
import time
from typing import Any

from raylite.tune import Trainable

__all__ = ["MyTrainableClass"]


class MyTrainableClass(Trainable):
    """Its reward rises towards `height`, over about `width` steps of `sleep` seconds each."""

    def step(self) -> dict[str, Any]:
        time.sleep(self.config.get("sleep", 0))
        progress = math.tanh((self.iteration + 1) / self.config.get("width", 1))
        return {"episode_reward_mean": progress * self.config.get("height", 1)}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Its only state is its iteration, which every checkpoint has."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        pass
